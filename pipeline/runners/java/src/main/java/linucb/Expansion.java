package linucb;

import java.util.Arrays;
import org.apache.beam.sdk.expansion.service.ExpansionServer;
import org.apache.beam.sdk.expansion.service.ExpansionService;
import org.apache.beam.sdk.expansion.service.ExpansionServiceOptions;
import org.apache.beam.sdk.options.PipelineOptionsFactory;

/** Beam's expansion service, whose own `main` listens on every interface. Takes a port, and then options. */
public final class Expansion {
  private Expansion() {}

  public static void main(String[] arguments) throws Exception {
    PipelineOptionsFactory.register(ExpansionServiceOptions.class);
    var service = new ExpansionService(Arrays.copyOfRange(arguments, 1, arguments.length));
    ExpansionServer.create(service, "localhost", Integer.parseInt(arguments[0]));
    Thread.currentThread().join();
  }
}
