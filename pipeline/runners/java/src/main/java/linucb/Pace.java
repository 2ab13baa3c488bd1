package linucb;

import java.io.IOException;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.streaming.api.operators.StreamingRuntimeContext;

/**
 * Keeps a join's topics in step, as Flink's watermark alignment does for its newer kind of source.
 *
 * <p>After an outage the smaller topic would be read to its end at once, and all of it would wait in the
 * join's state. So the readers tell the job manager their watermarks, and none goes far past the least.
 */
final class Pace {
  private static final long ASK_MILLIS = 200;

  private final StreamingRuntimeContext context;
  private final Topic topic;
  private long askedAt;
  private long limit = Long.MAX_VALUE;

  Pace(StreamingRuntimeContext context, Topic topic) {
    this.context = context;
    this.topic = topic;
  }

  /** A partition whose watermark is past this must wait. The one that is furthest behind never does. */
  long limit(long watermark) throws IOException {
    if (topic.leadMillis > 0 && System.currentTimeMillis() - askedAt >= ASK_MILLIS) {
      var task = context.getTaskInfo();
      var told = new HashMap<>(Map.of(topic.name + " " + task.getIndexOfThisSubtask(), watermark));
      // The job manager keeps these through a restart, which may have fewer readers.
      String name = "linucb watermarks of " + task.getNumberOfParallelSubtasks();
      limit = context.getGlobalAggregateManager().updateGlobalAggregate(name, told, new Least()) + topic.leadMillis;
      askedAt = System.currentTimeMillis();
    }
    return limit;
  }

  private static final class Least implements AggregateFunction<Map<String, Long>, Map<String, Long>, Long> {
    private static final long serialVersionUID = 1;

    @Override
    public Map<String, Long> createAccumulator() {
      return new HashMap<>();
    }

    @Override
    public Map<String, Long> add(Map<String, Long> told, Map<String, Long> watermarks) {
      return merge(watermarks, told);
    }

    @Override
    public Map<String, Long> merge(Map<String, Long> watermarks, Map<String, Long> newer) {
      watermarks.putAll(newer);
      return watermarks;
    }

    @Override
    public Long getResult(Map<String, Long> watermarks) {
      return watermarks.values().stream().min(Long::compare).orElseThrow();
    }
  }
}
