"""Users' files -> rows of fields -> records -> tokens -> packed batches; and the starter data."""
