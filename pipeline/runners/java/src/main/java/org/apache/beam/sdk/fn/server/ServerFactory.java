package org.apache.beam.sdk.fn.server;

import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.URI;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import linucb.StateWrites;
import org.apache.beam.model.pipeline.v1.Endpoints.ApiServiceDescriptor;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.BindableService;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.Server;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.ServerInterceptors;
import org.apache.beam.vendor.grpc.v1p69p0.io.grpc.netty.NettyServerBuilder;

/**
 * Takes the place of Beam's class, which gives out a loopback address but listens on every interface.
 *
 * <p>It opens the job server's ports, and those by which a task manager talks to its workers.
 */
public class ServerFactory {
  private static final InetAddress LOOPBACK = InetAddress.getLoopbackAddress();

  public interface UrlFactory {
    String createUrl(String host, int port);

    static UrlFactory createDefault() {
      return (host, port) -> host + ":" + port;
    }
  }

  private final UrlFactory urls;
  private final Supplier<Integer> ports;

  /** For Beam's in-process subclass, which opens no port. */
  public ServerFactory() {
    this(UrlFactory.createDefault(), () -> 0);
  }

  private ServerFactory(UrlFactory urls, Supplier<Integer> ports) {
    this.urls = urls;
    this.ports = ports;
  }

  public static ServerFactory createDefault() {
    return createWithUrlFactory(UrlFactory.createDefault());
  }

  public static ServerFactory createWithUrlFactory(UrlFactory urls) {
    return new ServerFactory(urls, () -> 0);
  }

  public static ServerFactory createWithPortSupplier(Supplier<Integer> ports) {
    return new ServerFactory(UrlFactory.createDefault(), ports);
  }

  public static ServerFactory createWithUrlFactoryAndPortSupplier(UrlFactory urls, Supplier<Integer> ports) {
    return new ServerFactory(urls, ports);
  }

  public Server allocateAddressAndCreate(List<BindableService> services, ApiServiceDescriptor.Builder endpoint)
      throws IOException {
    Server server = listen(services, ports.get());
    endpoint.setUrl(urls.createUrl(LOOPBACK.getHostName(), server.getPort()));
    return server;
  }

  public Server create(List<BindableService> services, ApiServiceDescriptor endpoint) throws IOException {
    return listen(services, URI.create("//" + endpoint.getUrl()).getPort());
  }

  /** The limits are those that Beam's workers count on. */
  private static Server listen(List<BindableService> services, int port) throws IOException {
    var builder = NettyServerBuilder.forAddress(new InetSocketAddress(LOOPBACK, port));
    builder.maxInboundMessageSize(Integer.MAX_VALUE).permitKeepAliveTime(19, TimeUnit.SECONDS);
    for (BindableService service : services) {
      builder.addService(
          ServerInterceptors.intercept(service, new StateWrites(), GrpcContextHeaderAccessorProvider.interceptor()));
    }
    return builder.build().start();
  }
}
