"""A MkDocs hook that keeps a figure and its spread on one line in a narrow table cell."""


def on_page_markdown(markdown, **_):
    return markdown.replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
