# Written by `spanjoin monitoring`, which overwrites any change made here.
apiVersion: 1
providers:
- name: spanjoin
  folder: spanjoin
  type: file
  options:
    path: /etc/grafana/provisioning/dashboards/spanjoin
