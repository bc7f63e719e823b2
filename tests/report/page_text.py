"""The text that a report's page shows when it opens, read without a browser."""

from html.parser import HTMLParser

_VOID_TAGS = ("meta", "link", "input")


class _TextParser(HTMLParser):
    def __init__(self, section_id):
        super().__init__()
        self.parts, self._section_id = [], section_id
        self._stack = [(False, section_id is None)]

    def handle_starttag(self, tag, attrs):
        if tag not in _VOID_TAGS:
            attributes, (is_hidden, is_selected) = dict(attrs), self._stack[-1]
            is_hidden |= "hidden" in attributes or tag in ("script", "style", "code", "template")
            self._stack.append((is_hidden, is_selected or attributes.get("id") == self._section_id))

    def handle_endtag(self, tag):
        self._stack.pop()

    def handle_data(self, data):
        if self._stack[-1] == (False, True):
            self.parts += data.split()


def get_page_text(report, section_id=None):
    parser = _TextParser(section_id)
    parser.feed(report.to_html())
    return " ".join(parser.parts)


def get_summary_text(report):
    return get_page_text(report, "summary")


def get_page_content(report):
    """Return the markup and the data, without the chart runtime, which has arbitrary words."""
    return report.to_html().partition("<script>")[0]
