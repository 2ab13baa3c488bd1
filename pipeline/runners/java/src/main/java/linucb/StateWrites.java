package linucb;

import java.io.UncheckedIOException;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.beam.model.fnexecution.v1.BeamFnApi.Elements;
import org.apache.beam.model.fnexecution.v1.BeamFnApi.StateRequest;
import org.apache.beam.model.fnexecution.v1.BeamFnApi.StateResponse;
import org.apache.beam.vendor.grpc.v1p69p0.com.google.protobuf.InvalidProtocolBufferException;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ForwardingServerCall.SimpleForwardingServerCall;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ForwardingServerCallListener.SimpleForwardingServerCallListener;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.Metadata;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ServerCall;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ServerCallHandler;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ServerInterceptor;

/**
 * Lets a worker send many writes of state as one message, since Python's gRPC takes longer over a message
 * than the learner over an arm. The other side is flink_state.py.
 *
 * <p>An append that has no key holds the writes, each as the data of one of an `Elements`. Beam's service gets
 * them one by one, and the worker gets one answer, with their errors. A header tells it that it may do so.
 */
public final class StateWrites implements ServerInterceptor {
  private static final Metadata.Key<String> OFFER = Metadata.Key.of("linucb-state-writes", Metadata.ASCII_STRING_MARSHALLER);

  private record Awaited(int answers, String errors) {}

  @Override
  @SuppressWarnings("unchecked")
  public <In, Out> ServerCall.Listener<In> interceptCall(
      ServerCall<In, Out> call, Metadata headers, ServerCallHandler<In, Out> next) {
    Map<String, Awaited> awaited = new ConcurrentHashMap<>();
    var answering =
        new SimpleForwardingServerCall<>(call) {
          @Override
          public void sendHeaders(Metadata own) {
            own.put(OFFER, "1");
            super.sendHeaders(own);
          }

          @Override
          public synchronized void sendMessage(Out message) {
            if (!(message instanceof StateResponse answer) || !awaited.containsKey(answer.getId())) {
              super.sendMessage(message);
              return;
            }
            Awaited before = awaited.remove(answer.getId());
            String errors = before.errors() + answer.getError();
            if (before.answers() > 1) {
              awaited.put(answer.getId(), new Awaited(before.answers() - 1, errors));
            } else {
              super.sendMessage((Out) answer.toBuilder().setError(errors).build());
            }
          }
        };
    return new SimpleForwardingServerCallListener<>(next.startCall(answering, headers)) {
      @Override
      public void onMessage(In message) {
        if (!(message instanceof StateRequest request) || request.hasStateKey()) {
          super.onMessage(message);
          return;
        }
        try {
          Elements writes = Elements.parseFrom(request.getAppend().getData());
          awaited.put(request.getId(), new Awaited(writes.getDataCount(), ""));
          for (Elements.Data write : writes.getDataList()) {
            var own = StateRequest.newBuilder().mergeFrom(write.getData());
            super.onMessage((In) own.setId(request.getId()).setInstructionId(request.getInstructionId()).build());
          }
        } catch (InvalidProtocolBufferException error) {
          throw new UncheckedIOException(error);
        }
      }
    };
  }
}
