website:
  sidebar:
    contents:
      - index.ipynb
      - section: Start
        expanded: true
        contents:
          - 00_quickstart.ipynb
      - section: Build a GPT
        expanded: true
        contents:
          - 01_tokenizer.ipynb
          - 02_datasets.ipynb
          - 03_first_model.ipynb
          - 04_attention.ipynb
          - 05_gpt.ipynb
          - 06_generate.ipynb
      - section: Train it
        expanded: true
        contents:
          - 07_optimizers.ipynb
          - 08_trainer.ipynb
          - 09_callbacks.ipynb
          - 10_hardware.ipynb
          - 11_pretrain.ipynb
          - 12_evaluate.ipynb
          - 13_decoding.ipynb
      - section: Make it useful
        expanded: true
        contents:
          - 14_finetune.ipynb
          - 15_lora.ipynb
          - 16_chat.ipynb
          - 17_seq2seq.ipynb
          - 18_classify.ipynb
          - 19_preferences.ipynb
          - 20_rewards.ipynb
      - { section: How to, contents: howto/*.ipynb }
      - { section: Reference, contents: reference/*.ipynb }
      - source/index.qmd  # which tools/book_pages.py writes
