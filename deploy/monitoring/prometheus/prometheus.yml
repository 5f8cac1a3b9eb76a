# Written by `spanjoin monitoring`, which overwrites any change made here.
global:
  scrape_interval: 10s
rule_files:
- rules/*.yml
scrape_configs:
- job_name: spanjoin
  static_configs:
  - targets:
    - 127.0.0.1:9464
