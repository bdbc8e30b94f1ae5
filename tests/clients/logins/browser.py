#!/usr/bin/env python
"""Opens the address, and submits each form as `alice` until a page has none."""

import sys
import urllib.request
from html.parser import HTMLParser
from urllib.parse import urlencode, urljoin


class Form(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.action, self.fields = None, {}
        self.feed(page.read().decode())

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        if tag == "form":
            self.action = attributes["action"]
        elif tag == "input":
            self.fields[attributes["name"]] = attributes.get("value") or "alice"


browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
page = browser.open(sys.argv[1])
while (form := Form(page)).action:
    page = browser.open(urljoin(page.url, form.action), urlencode(form.fields).encode())
