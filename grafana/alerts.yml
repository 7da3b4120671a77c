# Prometheus rules. Name this file under `rule_files` in prometheus.yml.
groups:
  - name: sglang-gdn-cache
    rules:
      - record: sglang:gdn_cache_lost_share:rate10m
        expr: |
          sum by (instance, model_name, reason) (rate(sglang:gdn_cache_tokens_lost_total[10m]))
          / ignoring (reason) group_left
          sum by (instance, model_name) (rate(sglang:gdn_cache_prompt_tokens_total[10m]))

      - alert: GdnCachePromptsVaryEarly
        expr: sglang:gdn_cache_lost_share:rate10m{reason="varies_early"} > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} loses {{ $value | humanizePercentage }} of its prompt tokens to prompts that vary early."
          description: A client sends a timestamp, an id or reordered tools ahead of text that it repeats. gdn_cache.parted_at in its replies says where.

      - alert: GdnCacheOutOfMemory
        expr: sum without (reason) (sglang:gdn_cache_lost_share:rate10m{reason=~"evicted|save_skipped"}) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} loses {{ $value | humanizePercentage }} of its prompt tokens for lack of memory."
          description: Run `sglang-gdn-cache explain` on the instance to learn which pool to grow.

      - alert: GdnCacheSharedPrefixesUnmarked
        expr: sglang:gdn_cache_lost_share:rate10m{reason="not_checkpointed"} > 0.1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} loses {{ $value | humanizePercentage }} of its prompt tokens at shared prefixes that had no checkpoint."
          description: Clients can mark a prefix's end with cache_control or prompt_cache_breakpoint.

      - alert: GdnCacheHoldsRequestsBack
        expr: max by (instance, model_name) (max_over_time(sglang:gdn_cache_longest_hold_seconds[5m])) > 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has held a request back for {{ $value | humanizeDuration }}."
          description: The contexts in use outgrow the memory. The log's "GDN cache held" lines name each request. Add memory or replicas, or lower --gdn-cache-max-hold-seconds.
