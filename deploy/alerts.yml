# Alert rules for a Prometheus job named "undo".
groups:
  - name: undo
    rules:
      - alert: UndoDaemonDown
        expr: up{job="undo"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The daemon does not answer. What a crash caught stays in the tree until it starts.
      - alert: UndoRevertFailing
        expr: undo_failing_transactions > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A revert or clean-up keeps failing. `undo-bin status` gives the cause.
      - alert: UndoRevertBacklogOld
        expr: undo_revert_backlog_oldest_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: Programs that read the tree directly have seen aborted changes for over ten minutes.
      - alert: UndoFilesRescued
        expr: undo_rescued_entries > 0
        labels: {severity: warning}
        annotations:
          summary: Undo has put files in .undo/rescued. Look at them, then remove them.
      - alert: UndoPreparedTransactionWaiting
        expr: undo_open_transactions{phase="prepared"} > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Prepared transactions have held locks and space for an hour.
      - alert: UndoFlushSlow
        expr: histogram_quantile(0.99, rate(undo_wal_flush_duration_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The disk is slow to flush, and every commit waits for it.
