package linucb;

import java.io.Serializable;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;

/** A topic and its clients' settings. Filled from `_Topic` in transforms/streaming/kafka.py. */
public final class Topic implements Serializable {
  private static final long serialVersionUID = 1;

  String name;
  boolean acceptsGaps;
  boolean onlyWorkersConnect; // the settings refer to secrets that the launcher may not have
  long leadMillis; // how far it may be read ahead of the others that have a lead; 0 for no limit
  private HashMap<String, String> config;

  public void setName(String name) {
    this.name = name;
  }

  public void setConfig(Map<String, String> config) {
    this.config = new HashMap<>(config);
  }

  public void setAcceptsGaps(Boolean acceptsGaps) {
    this.acceptsGaps = acceptsGaps;
  }

  public void setOnlyWorkersConnect(Boolean onlyWorkersConnect) {
    this.onlyWorkersConnect = onlyWorkersConnect;
  }

  public void setLeadMillis(Long leadMillis) {
    this.leadMillis = leadMillis;
  }

  Map<String, Object> config() {
    return new HashMap<>(config);
  }

  Admin admin() {
    return Admin.create(config());
  }
}
