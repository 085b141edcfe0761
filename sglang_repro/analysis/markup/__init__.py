"""Tables and pages in HTML, Markdown and LaTeX, in which a user's text stays text."""
