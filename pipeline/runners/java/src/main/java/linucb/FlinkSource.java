package linucb;

import java.io.IOException;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import java.util.TreeMap;
import java.util.concurrent.ExecutionException;
import org.apache.beam.sdk.io.UnboundedSource;
import org.apache.beam.sdk.values.KV;
import org.apache.beam.sdk.values.ValueWithRecordId;
import org.apache.beam.sdk.values.WindowedValue;
import org.apache.beam.sdk.values.WindowedValues;
import org.apache.flink.api.common.state.CheckpointListener;
import org.apache.flink.api.common.state.ListState;
import org.apache.flink.api.common.state.ListStateDescriptor;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.runtime.state.FunctionInitializationContext;
import org.apache.flink.runtime.state.FunctionSnapshotContext;
import org.apache.flink.streaming.api.checkpoint.CheckpointedFunction;
import org.apache.flink.streaming.api.functions.source.legacy.RichParallelSourceFunction;
import org.apache.flink.streaming.api.operators.StreamingRuntimeContext;
import org.apache.flink.streaming.api.watermark.Watermark;
import org.apache.kafka.clients.admin.Admin;

/**
 * Runs a {@link PackSource} in Flink, in place of Beam's wrapper, which does two things that we cannot have.
 *
 * <p>It ends the watermark whenever it is stopped, which empties all state before `flink stop` saves it.
 * And it stores the source itself in each checkpoint, with its settings, secrets and partitions.
 */
public class FlinkSource extends RichParallelSourceFunction<WindowedValue<ValueWithRecordId<KV<byte[], byte[]>>>>
    implements CheckpointedFunction, CheckpointListener {
  private static final long serialVersionUID = 1;
  private static final int PENDING_CHECKPOINTS = 32;
  private static final int BURST_BYTES = 32 << 20;

  private final PackSource source;
  private volatile boolean running = true;
  private transient ListState<String> state;
  private transient List<Place> restored;
  private transient PackReader reader;
  private transient PackSource.Mark emitted; // changes under the checkpoint lock
  private transient TreeMap<Long, PackSource.Mark> pending;

  /** Runs at submission, where a wrong address, login or topic should fail once and not for ever. */
  protected FlinkSource(UnboundedSource<?, ?> given) throws InterruptedException {
    if (!(given instanceof PackSource packs)) {
      throw new IllegalArgumentException("this job server runs only linucb's Kafka source, not " + given);
    }
    source = packs;
    if (!source.topic.onlyWorkersConnect) {
      try (Admin admin = source.topic.admin()) {
        admin.describeTopics(List.of(source.topic.name)).allTopicNames().get();
      } catch (ExecutionException error) {
        throw new IllegalStateException("cannot read the topic " + source.topic.name + ": " + error.getMessage());
      }
    }
  }

  /** Every subtask is restored with every place, so partitions are dealt anew at any parallelism. */
  @Override
  public void initializeState(FunctionInitializationContext context) throws Exception {
    var store = context.getOperatorStateStore();
    state = store.getUnionListState(new ListStateDescriptor<>("places", String.class));
    List<String> texts = new ArrayList<>();
    state.get().forEach(texts::add);
    if (context.isRestored() && texts.isEmpty()) {
      texts = KafkaIoState.take(store, (StreamingRuntimeContext) getRuntimeContext());
    }
    restored = texts.stream().map(Place::parse).toList();
  }

  @Override
  public void open(OpenContext context) {
    var task = getRuntimeContext().getTaskInfo();
    PackSource own = source.split(task.getNumberOfParallelSubtasks(), null).get(task.getIndexOfThisSubtask());
    reader = own.createReader(null, new PackSource.Mark(restored, null));
    reader.start();
    emitted = reader.getCheckpointMark();
    pending = new TreeMap<>();
  }

  /**
   * A backlog leaves in bursts. Beam ends a bundle only under the lock, so a burst is not cut, and the cost
   * of a bundle and of each visit to an arm is spread over many events, with no wait added to a trickle.
   */
  @Override
  public void run(SourceContext<WindowedValue<ValueWithRecordId<KV<byte[], byte[]>>>> context) throws IOException {
    var pace = new Pace((StreamingRuntimeContext) getRuntimeContext(), source.topic);
    long watermark = Long.MIN_VALUE;
    while (running) {
      // Outside the lock, which the timers and checkpoints of every chained step need too.
      var burst = new ArrayDeque<WindowedValue<ValueWithRecordId<KV<byte[], byte[]>>>>();
      long bytes = 0;
      do {
        reader.keepBefore(pace.limit(reader.getWatermark().getMillis()));
        if (!reader.advance()) {
          break;
        }
        var pack = reader.getCurrent();
        bytes += pack.getKey().length + pack.getValue().length;
        var element = new ValueWithRecordId<>(pack, new byte[0]);
        burst.add(WindowedValues.timestampedValueInGlobalWindow(element, reader.getCurrentTimestamp()));
      } while (bytes < BURST_BYTES && reader.hasBacklog());
      synchronized (context.getCheckpointLock()) {
        while (!burst.isEmpty()) {
          context.collect(burst.poll());
        }
        emitted = reader.getCheckpointMark();
        if (reader.getWatermark().getMillis() > watermark) {
          watermark = reader.getWatermark().getMillis();
          context.emitWatermark(new Watermark(watermark));
        }
      }
    }
  }

  @Override
  public void snapshotState(FunctionSnapshotContext context) throws Exception {
    state.update(emitted.places.stream().map(Place::text).toList());
    pending.put(context.getCheckpointId(), emitted);
    if (pending.size() > PENDING_CHECKPOINTS) {
      pending.pollFirstEntry();
    }
  }

  @Override
  public void notifyCheckpointComplete(long id) {
    if (pending.containsKey(id)) {
      pending.get(id).finalizeCheckpoint();
    }
    pending.headMap(id, true).clear();
  }

  @Override
  public void cancel() {
    running = false;
  }

  @Override
  public void close() {
    if (reader != null) {
      reader.close();
    }
  }
}
