import mutants


def test_every_mutant_still_applies():
    assert mutants.stale() == []
