import tests.parity.conftest  # noqa: F401  (it sets Keras's backend)
