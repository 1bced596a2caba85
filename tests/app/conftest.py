import pytest

from browsing import chromium, visitor


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    with visitor(browser) as open_page:
        yield open_page
