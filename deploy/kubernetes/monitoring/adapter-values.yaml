# Values for the Helm chart prometheus-adapter, which gives the autoscaler each pod's queue.
rules:
  custom:
    - seriesQuery: ortserve_queue_rows{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # Over all versions, and over a minute, since one scrape sees only an instant of the queue.
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
