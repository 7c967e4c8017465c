"""Index expressions: nodes, simplification, programs and their evaluator."""
