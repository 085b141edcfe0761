"""Generated patterns, over few enough characters that all short texts can be tried."""

from hypothesis import strategies as st

ALPHABET = "te é红"

_atoms = st.sampled_from([*ALPHABET, "te", " te", "红é", "[te]", "[^t]", "[é红]", ".", r"\s", ""])
patterns = st.recursive(
    _atoms,
    lambda inner: (
        st.lists(inner, min_size=2, max_size=4).map("".join)
        | st.lists(inner, min_size=2, max_size=3).map(lambda ways: f"({'|'.join(ways)})")
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["?", "*", "+", "+?", "{2}", "{1,3}"]))
    ),
    max_leaves=8,
)
