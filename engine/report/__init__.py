"""report.html: the verdict, the charts and the page."""
