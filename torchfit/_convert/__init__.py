"""Turns a trained Keras model into the source of a torch module, and runs that source.

- `files` opens what Keras saved, with `hdf5` to index it. `graph` reads the architecture in every spelling.
- `translation` checks each layer against the table in `rules`, and runs its rule with one of the `calls`.
  The rules are in `layers`, `spatial`, `recurrent`, `preprocessing`, `operations` and `supplied`.
- `writer` collects the lines of a class, and `source` joins them with the `helpers` that they use.
- `weights` finds the saved arrays and lays them out for torch. `building` puts them into the module.
- `training` and `optimizing` carry over what `compile` set, and `verify` compares the result with Keras.
- `converted` has `from_keras`, and `command` the command line.
"""

from torchfit._convert.converted import ConvertedModel, from_keras

__all__ = ["ConvertedModel", "from_keras"]
