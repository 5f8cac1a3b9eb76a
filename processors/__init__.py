"""What spans mean. Nothing here does I/O, reads a clock or knows of Kafka."""
