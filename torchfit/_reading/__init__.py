"""Works out what a module's output means: the task, logits or probabilities, the class axis and the masks.

- `evidence` weighs all clues, the strongest first, and says which one decided.
- `scales` follows the module's operations back to a softmax or a sigmoid.
- `tape` writes down the operations of the user's loss, which `loss_ops`, `masks` and `reductions` then read.
- `row_mixing` tells from such a tape whether a loss compares the rows of its batch.
- `outputs` finds each output and target in nested results. `hugging_face` and `next_token` know those models.
"""
