import pytest

from rsic_jax.model.tokens import NO_CONCEPT
from rsic_jax.text.concepts import is_concept, map_tokens_to_concepts
from rsic_jax.text.vocabulary import Vocabulary


@pytest.mark.parametrize("word", ["tennis", "boats", "shed", "gully", "parking", "rizière", "河流"])
def test_any_content_word_is_a_concept(word):
    assert is_concept(word)


@pytest.mark.parametrize("word", ["the", "areas", "neatly", "parked", "yellow-brown", "12", "goes"])
def test_other_word_classes_are_not_concepts(word):
    assert not is_concept(word)


def test_plural_makes_a_singular_in_ed_a_concept():
    vocabulary = Vocabulary(["riverbed", "riverbeds"])
    assert vocabulary.decode_tokens(map_tokens_to_concepts(vocabulary)) == ["riverbed"] * 2


def test_plurals_share_the_concept_of_their_singular():
    words = ["factories", "factory", "church", "churches", "trees", "grass", "many"]
    vocabulary = Vocabulary(words)
    concept_ids = map_tokens_to_concepts(vocabulary)
    concepts = vocabulary.decode_tokens(concept_ids)
    assert concepts == ["factory", "factory", "church", "church", "trees", "grass"]
    assert concept_ids[vocabulary.token_to_id["many"]] == NO_CONCEPT
