project:
  type: website
  output-dir: _docs
  resources: [images/*, theme/*.js]

format:
  html:
    theme:
      light: [theme/book.scss, theme/light.scss]
      dark: [theme/book.scss, theme/dark.scss]
    respect-user-color-scheme: true
    highlight-style: a11y
    include-in-header:
      text: |
        <link rel="icon" href="data:,">
        <link rel="stylesheet" href="/pagefind/pagefind-component-ui.css">
        <script type="module" src="/pagefind/pagefind-component-ui.js"></script>
        <script type="module" src="/theme/search.js"></script>
        <script type="module" src="/theme/reading.js"></script>
    toc: true
    search: false
    html-math-method: mathml  # browsers draw it themselves, with no script from elsewhere
    code-overflow: scroll
    grid:
      sidebar-width: 300px
      body-width: 1040px
      margin-width: 220px

website:
  title: lmbook
  page-navigation: true
  search: false  # Quarto's own matches only whole phrases; theme/search.js puts Pagefind in its place
  sidebar:
    style: docked
    collapse-level: 1

metadata-files: [sidebar.yml]
