package linucb;

import static java.util.stream.Collectors.toMap;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.locks.LockSupport;
import org.apache.beam.sdk.io.UnboundedSource;
import org.apache.beam.sdk.values.KV;
import org.apache.flink.runtime.execution.SuppressRestartsException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.OffsetOutOfRangeException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.joda.time.Instant;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Reads all of a split's partitions with one consumer, so that an idle one delays no other.
 *
 * <p>A partition's watermark follows its messages while there is a backlog, and the clock once there is
 * none. Only the broker's word counts for that, so the watermark stands still while the broker is down.
 */
final class PackReader extends UnboundedSource.UnboundedReader<KV<byte[], byte[]>> {
  private static final Logger LOG = LoggerFactory.getLogger(PackReader.class);
  /** A steady trickle is gathered for this long. A message that ends a pause leaves at once. */
  private static final long GATHER_MILLIS = 50;
  private static final long ENDS_MILLIS = 500;
  private static final long BACKLOG_MESSAGES = 1000;

  private final PackSource source;
  private final String topic;
  private final Map<Integer, Place> restored = new HashMap<>();
  private final Map<Integer, Place> places = new TreeMap<>(); // of what has been handed on
  private final Deque<Pack> ready = new ArrayDeque<>();
  private KafkaConsumer<byte[], byte[]> consumer;
  private Admin admin;
  private boolean beginsAtEnd;
  private Ends ends;
  private CompletableFuture<Ends> asked;
  private long askedAt;
  private long gatheredAt;
  private Pack current;

  PackReader(PackSource source, List<Place> saved) {
    this.source = source;
    topic = source.topic.name;
    for (Place place : saved) {
      if (place.topic().equals(topic) && place.offset() >= 0) {
        restored.put(place.partition(), place);
      }
    }
  }

  /** Finds the partitions and their first offsets, and reads nothing yet. */
  @Override
  public boolean start() {
    admin = source.topic.admin();
    Map<String, Object> config = source.topic.config();
    // Left to reset its own offsets, the consumer would pass over a gap in silence.
    beginsAtEnd = "latest".equals(String.valueOf(config.put("auto.offset.reset", "none")).trim());
    consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    learn(Ends.ask(admin, source).join(), restored.isEmpty());
    return false;
  }

  /** Waits up to {@link #GATHER_MILLIS} for a message. */
  @Override
  public boolean advance() {
    if (ready.isEmpty()) {
      catchUp();
      gather();
    }
    current = ready.poll();
    if (current != null) {
      places.compute(current.partition, (number, place) -> place.advanced(current.nextOffset, current.newest));
    }
    return current != null;
  }

  /** Leaves in Kafka the messages of each partition whose watermark is past the limit. */
  void keepBefore(long limit) {
    for (Place place : places.values()) {
      var partition = List.of(partition(place.partition()));
      if (place.watermark() > limit) {
        consumer.pause(partition);
      } else {
        consumer.resume(partition);
      }
    }
  }

  /** Whether more is there to be read at once. */
  boolean hasBacklog() {
    var paused = consumer.paused();
    return !ready.isEmpty()
        || consumer.assignment().stream()
            .anyMatch(one -> !paused.contains(one) && consumer.currentLag(one).orElse(0) >= BACKLOG_MESSAGES);
  }

  /** A new job begins at its group's offsets. A partition that is added later is read from its start. */
  private void learn(Ends found, boolean isNewJob) {
    ends = found;
    List<Integer> added = found.offsets().keySet().stream().filter(number -> !places.containsKey(number)).toList();
    if (added.isEmpty()) {
      return;
    }
    added.forEach(number -> places.put(number, new Place(topic, number, -1, 0)));
    consumer.assign(places.keySet().stream().map(this::partition).toList());
    Map<TopicPartition, OffsetAndMetadata> committed = isNewJob ? consumer.committed(consumer.assignment()) : Map.of();
    for (int number : added) {
      if (restored.containsKey(number)) {
        places.put(number, restored.get(number));
        consumer.seek(partition(number), restored.get(number).offset());
      } else if (committed.get(partition(number)) != null) {
        consumer.seek(partition(number), committed.get(partition(number)).offset());
      } else if (isNewJob && beginsAtEnd) {
        consumer.seekToEnd(List.of(partition(number)));
      } else {
        consumer.seekToBeginning(List.of(partition(number)));
      }
    }
    places.replaceAll((number, place) -> place.advanced(consumer.position(partition(number)), 0));
    LOG.info("Reading from {}", places.values());
  }

  /** The consumer's position passes over aborted messages and transactions' markers, which no poll gives. */
  private void catchUp() {
    if (asked != null && asked.isDone()) {
      Ends found = ends;
      try {
        found = asked.join();
      } catch (CompletionException error) {
        LOG.warn("The watermark of {} waits for the broker: {}", topic, error.getCause().toString());
      }
      asked = null;
      learn(found, false);
    }
    if (asked == null && System.currentTimeMillis() - askedAt >= ENDS_MILLIS) {
      askedAt = System.currentTimeMillis();
      asked = Ends.ask(admin, source);
    }
    places.replaceAll(
        (number, place) -> {
          long position = consumer.position(partition(number));
          boolean atEnd = position >= ends.offsets().getOrDefault(number, Long.MAX_VALUE);
          return place.advanced(position, atEnd ? ends.time() : 0);
        });
  }

  private void gather() {
    if (places.isEmpty()) {
      LockSupport.parkNanos(Duration.ofMillis(GATHER_MILLIS).toNanos());
      return;
    }
    Map<Integer, Pack> open = new HashMap<>();
    long wait = GATHER_MILLIS;
    boolean full = false;
    while (wait > 0 && !full) {
      var polled = poll(wait);
      long now = System.currentTimeMillis();
      for (TopicPartition partition : polled.partitions()) {
        Pack pack = open.get(partition.partition());
        for (var message : polled.records(partition)) {
          if (pack == null || pack.isFull()) {
            pack = new Pack(places.get(partition.partition()));
            open.put(partition.partition(), pack);
            ready.add(pack);
          }
          pack.add(message, now);
          full |= pack.isFull();
        }
      }
      wait = polled.isEmpty() ? 0 : Math.min(GATHER_MILLIS, gatheredAt + GATHER_MILLIS - now);
    }
    if (!ready.isEmpty()) {
      gatheredAt = System.currentTimeMillis();
    }
  }

  /** No restart would bring deleted messages back, so a gap ends the job. */
  private ConsumerRecords<byte[], byte[]> poll(long millis) {
    try {
      return consumer.poll(Duration.ofMillis(millis));
    } catch (OffsetOutOfRangeException error) {
      String gap =
          "Kafka no longer has the next offsets to be read, " + error.offsetOutOfRangePartitions()
              + ": retention has deleted messages that were never read, or the topic was made anew";
      if (!source.topic.acceptsGaps) {
        throw new SuppressRestartsException(
            new IllegalStateException(gap + ". To go on from the oldest that are left, add --accept-gaps"));
      }
      LOG.warn("{}. The job goes on from the oldest that are left", gap);
      consumer.seekToBeginning(error.partitions());
      return ConsumerRecords.empty();
    }
  }

  private TopicPartition partition(int number) {
    return new TopicPartition(topic, number);
  }

  @Override
  public KV<byte[], byte[]> getCurrent() {
    return current.element();
  }

  @Override
  public Instant getCurrentTimestamp() {
    return new Instant(current.oldest);
  }

  @Override
  public Instant getWatermark() {
    return new Instant(places.values().stream().mapToLong(Place::watermark).min().orElse(ends.time()));
  }

  @Override
  public PackSource.Mark getCheckpointMark() {
    List<Place> reached = List.copyOf(places.values());
    return new PackSource.Mark(reached, reached.isEmpty() ? null : () -> commit(reached));
  }

  /** By the admin client, which unlike the consumer may be called from the runner's thread. */
  private void commit(List<Place> reached) {
    var offsets =
        reached.stream()
            .collect(toMap(place -> partition(place.partition()), place -> new OffsetAndMetadata(place.offset())));
    admin
        .alterConsumerGroupOffsets(source.topic.config().get("group.id").toString().trim(), offsets)
        .all()
        .whenComplete(
            (done, error) -> {
              if (error != null) {
                LOG.warn("The offsets of {} were not committed: {}", topic, error.toString());
              }
            });
  }

  @Override
  public PackSource getCurrentSource() {
    return source;
  }

  /** Leaves the last checkpoint's commit some time to arrive. */
  @Override
  public void close() {
    boolean interrupted = Thread.interrupted();
    try {
      if (admin != null) {
        admin.close(Duration.ofSeconds(5));
      }
      if (consumer != null) {
        consumer.close(Duration.ZERO);
      }
    } finally {
      if (interrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }
}
