website:
  sidebar:
    contents:
      - index.ipynb
      - { section: Start here, contents: 0*.ipynb }
      - { section: Data, contents: 1*.ipynb }
      - { section: The model, contents: 2*.ipynb }
      - { section: Training, contents: 3*.ipynb }
      - { section: Jobs, contents: 4*.ipynb }
      - { section: In and out, contents: 5*.ipynb }
      - { section: Interfaces, contents: 6*.ipynb }
      - { section: Benchmarks, contents: 7*.ipynb }
      - { section: How to, contents: 8*.ipynb }
      - { section: Reference, contents: 9*.ipynb }
