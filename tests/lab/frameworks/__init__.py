"""Record real Spark, Flink and Tez jobs. See captures/frameworks/README.md."""
