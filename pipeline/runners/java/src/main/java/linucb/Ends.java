package linucb;

import static java.util.stream.Collectors.toMap;

import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ListOffsetsOptions;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.common.IsolationLevel;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.TopicPartitionInfo;

/**
 * A split's partitions and their end offsets. Every message from before `time` is below these.
 *
 * <p>They are the high watermarks. The last stable offset would hide what waits behind an open transaction.
 */
record Ends(long time, Map<Integer, Long> offsets) {
  static CompletableFuture<Ends> ask(Admin admin, PackSource source) {
    long time = System.currentTimeMillis();
    String topic = source.topic.name;
    var options = new ListOffsetsOptions(IsolationLevel.READ_UNCOMMITTED);
    return admin
        .describeTopics(List.of(topic))
        .allTopicNames()
        .toCompletionStage()
        .thenApply(
            topics ->
                topics.get(topic).partitions().stream()
                    .map(TopicPartitionInfo::partition)
                    .filter(source::owns)
                    .collect(toMap(number -> new TopicPartition(topic, number), number -> OffsetSpec.latest())))
        .thenCompose(wanted -> admin.listOffsets(wanted, options).all().toCompletionStage())
        .thenApply(
            found ->
                found.entrySet().stream()
                    .collect(toMap(end -> end.getKey().partition(), end -> end.getValue().offset())))
        .thenApply(offsets -> new Ends(time, offsets))
        .toCompletableFuture();
  }
}
