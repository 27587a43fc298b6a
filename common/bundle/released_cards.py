"""The model cards that were shipped with format 1, whose runs and bundles hold a copy of one and no checksums."""

RELEASED_WEIGHTS = {"mambaulite_isic2017": "fbc1b471860274196b07eea27ac920c585e6904b4b85e9252574772c1157cf67"}
RELEASED_WEIGHTS_LICENSE = "Apache License 2.0."
# `compute_checksum` of every item of those cards.
RELEASED_CHECKSUMS = set(
    """
    055548c2e22d 0cb100d5a419 0cda45a77740 1060eb9841c0 10fc21f9dc45 16cf21b90f0e 17f11c0c6c05 1d10291119b6 23df8a10e81a
    27c379898346 2dff6b595827 34e3ac354b73 40d2ac0b7a17 445632ec3ed3 447671506298 49c5c7982942 5641928923c4 5bd3d86bdb8f
    6173ed0e391a 62545b0580ba 65e7628004aa 68761e5a681b 68ac761cadea 69f5184e4bac 6a39dfb0d16b 6ecd9b1519e4 7a81c50b111a
    7b45b54504ae 7f4eb28e934c 823fea15436a 882590bdf39d 897902b3be06 8d4afaa3a5b6 93ff870f1dc1 942d2d0f3c72 9fd96730187c
    ac31eda7b026 aced7d357b6e b821e80ccbaa c8432024314b cd8f9b603102 d184ac237319 e05799c7a0ad e358bd5e9a93 e568dccc7c0c
    e8e837913e8d e9914300cb1b eac938baf7e7 eb44abaf79c7 ecb087abab21 eeb0a2873c9e f137a6ad88a1 f18851299b15 f39059a7f111
    f481596e6cc3 f73af3632626
    """.split()  # noqa: SIM905
)
