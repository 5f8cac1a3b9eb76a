"""A simulated server and a local Apache Kafka, for the demo, the tests and the benchmarks."""
