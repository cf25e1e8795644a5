"""Lists of common nouns, and their substitution for words that a tokenizer splits."""

from collections.abc import Callable, Iterable

from graphicl.errors import SetupError

SPARE_NOUNS = """
    table chair river window bottle garden pencil bridge candy tiger horse cloud bread glass train shoe door lemon
    forest island hammer mirror camera castle rabbit button basket ladder pillow rocket anchor barrel jacket kettle
    tower wagon whale wheel piano onion nail moon lake king hat goat fish drum desk cake boat bell bear bag tree stone
    snow salt road rain paper oil map leaf key ice hill gold fox flag farm dog cup corn coat clock cat bus book bone
    bed ball arm wall tent tea star soup ship sheep rope rice pen park nest mouse meat lion knife horn gate fork fence
    engine duck doll deer crown cow coin cheese chain cave card camp bowl belt beach bank wolf wire truck tooth spoon
""".split()  # noqa: SIM905
# The manifold-steering graphs need 81 nouns that are single tokens without a leading space, which fewer nouns are.
_EXTRA_NOUNS = """
    ant arrow bat bean bee bench berry bolt boot box boy brain brush bug bull cap car cart chip church city cloth club
    coal dust ear earth egg eye fan film finger fire floor flower food fruit girl grass gun hair hall hand heart hook
    house ink iron jar jet leg lip lock machine mask metal money mouth mud neck nut pan phone pie pin pipe plane plant
    plate pole pool pot radio rat rock rod rose sand school sea seat seed shell shirt shop skin sky song stick storm
""".split()  # noqa: SIM905
BARE_NOUNS = SPARE_NOUNS + _EXTRA_NOUNS


def find_substitutions(words: Iterable[str], get_token_id: Callable[[str], int | None]) -> dict[str, str]:
    """Map each word that has no unique single token to one of `SPARE_NOUNS` that has.

    Pass the words of all vocabularies in one call, so that the substitutions preserve the overlaps between them.

    Args:
        words: The words to check. Of several words with the same token id, only the first keeps it.
        get_token_id: Returns a word's token id, or None if the word is not a single token.

    Raises:
        SetupError: If too few spare nouns are single tokens.
    """
    token_ids = {word: get_token_id(word) for word in words}
    first_word_by_id = {token_id: word for word, token_id in reversed(token_ids.items()) if token_id is not None}
    spare_nouns_by_id = {}
    for noun in SPARE_NOUNS:
        token_id = get_token_id(noun)
        if token_id is not None and token_id not in first_word_by_id:
            spare_nouns_by_id[token_id] = noun
    unusable_words = [
        word for word, token_id in token_ids.items() if token_id is None or first_word_by_id[token_id] != word
    ]
    if len(unusable_words) > len(spare_nouns_by_id):
        raise SetupError(
            f"{len(unusable_words)} words are not single tokens for this model (such as '{unusable_words[0]}'), and "
            f"only {len(spare_nouns_by_id)} spare nouns are. List single-token words under [words] in a profile."
        )
    return dict(zip(unusable_words, spare_nouns_by_id.values(), strict=False))
