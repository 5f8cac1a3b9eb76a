"""How spans move: files, Kafka, HTTP and the command line."""
