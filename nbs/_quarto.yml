project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    tbl-colwidths: false

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
