apiVersion: v2
name: spanjoin
description: Live latency monitoring for LLM serving clusters, from msServiceProfiler's spans
type: application
version: 0.1.0
appVersion: 0.1.0
