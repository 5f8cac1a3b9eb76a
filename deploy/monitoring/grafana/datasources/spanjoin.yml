# Written by `spanjoin monitoring`, which overwrites any change made here.
apiVersion: 1
datasources:
- name: Prometheus (spanjoin)
  uid: spanjoin-prometheus
  type: prometheus
  access: proxy
  url: http://127.0.0.1:9090
  jsonData:
    timeInterval: 10s
