import pytest

from casemate import CasemateError
from casemate.threats.text.wordnet import find_wordnet


@pytest.fixture
def wordnet():
    try:
        return find_wordnet()
    except CasemateError as error:
        pytest.skip(str(error))
