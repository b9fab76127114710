project:
  output-dir: _docs

website:
  title: "lmbook"
  site-url: "/"
  description: "Turn your own text into a language model, with a book that shows how."
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
