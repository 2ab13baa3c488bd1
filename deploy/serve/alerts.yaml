# Prometheus rules for `linucb serve`. Scrape each server as the job `linucb`, with its key as a bearer token.
groups:
  - name: linucb
    rules:
      - alert: LinUCBServerDown
        expr: up{job="linucb"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: LinUCBLoopDown
        expr: linucb_loop_up == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The loop {{ $labels.loop }} of {{ $labels.instance }} is down. Its page says why."}
      - alert: LinUCBLogUnwritable
        expr: >-
          linucb_log_writable == 0
          or sum without (reason) (rate(linucb_refusals_total{reason="unavailable"}[1m])) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses records. Check its disk or its broker."}
      - alert: LinUCBNotLearning
        expr: linucb_learner_up == 0 or linucb_model_overdue == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The model of {{ $labels.instance }} is not learning. Its page says why."}
      - alert: LinUCBModelUnreadable
        expr: linucb_model_readable == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} answers from its last good model."}
      - alert: LinUCBRewardsNotJoining
        expr: >-
          sum without (outcome) (increase(linucb_rewards_settled_total{outcome="joined"}[1h]))
          < 0.8 * (sum without (outcome) (increase(linucb_rewards_settled_total[1h])) > 20)
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Many rewards join no decision. Check their event ids and --reward-wait."}
      - alert: LinUCBRewardsStopped
        expr: >-
          sum by (job, loop) (increase(linucb_rewards_total[1h])) == 0
          and sum by (job, loop) (increase(linucb_decisions_total[1h])) > 1000
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "No reward comes, so every decision is learned with the default reward."}
      - alert: LinUCBRequestsRefused
        expr: >-
          sum without (route, status) (rate(linucb_http_requests_total{route=~"/v1/.*", status!~"2..|503"}[10m]))
          > 0.05 * sum without (route, status) (rate(linucb_http_requests_total{route=~"/v1/.*"}[10m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of requests fail. linucb_refusals_total has the reasons."}
      - alert: LinUCBEventsSetAside
        expr: linucb_model_alarm == 1
        labels: {severity: warning}
        annotations: {summary: "The scale of a value has changed, so events are not learned. /healthz has the cause."}
      - alert: LinUCBSlow
        expr: histogram_quantile(0.99, rate(linucb_http_request_seconds_bucket{route="/v1/decisions"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One decision in a hundred takes over 100 ms."}
      - alert: LinUCBRestarting
        expr: increase(linucb_restarts_total[30m]) > 3
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.process }} of {{ $labels.instance }} keeps dying."}
