"""Reading and writing: users' data, shards, records and model descriptions."""
