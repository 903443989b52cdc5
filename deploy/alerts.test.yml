# Run with `promtool test rules`.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="undo"}', values: 1x5 0x80}
      - {series: undo_failing_transactions, values: 0 1 0x3 1x80}
      - {series: undo_revert_backlog_oldest_age_seconds, values: 0+60x85}
      - {series: undo_rescued_entries, values: 0x5 1x80}
      - {series: 'undo_open_transactions{phase="prepared"}', values: 1x85}
      - {series: 'undo_wal_flush_duration_seconds_bucket{le="0.25"}', values: 0x85}
      - {series: 'undo_wal_flush_duration_seconds_bucket{le="1"}', values: 0+10x85}
      - {series: 'undo_wal_flush_duration_seconds_bucket{le="+Inf"}', values: 0+10x85}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 4m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 70m, exp_samples: [{labels: '{}', value: 6}]}
