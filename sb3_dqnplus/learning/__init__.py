"""The learner: from batches to new weights. It works on tensors only, and needs no env."""
