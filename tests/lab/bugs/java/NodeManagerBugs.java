import java.nio.file.Files;
import java.util.*;
import java.util.function.Consumer;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;

/** Bugs that an AM triggers with its calls to a NodeManager, or with the resources that it declares. */
class NodeManagerBugs extends Scenario {
  /** YARN-644. */
  static void startWithoutToken() throws Exception {
    BugAm am = BugAm.createRegistered();
    Container container = am.allocateContainer();
    var request = StartContainersRequest.newInstance(List.of(StartContainerRequest.newInstance(createLaunchContext("true"), null)));
    BugAm.logFailure("startContainers", () -> am.getNmProxy(container).startContainers(request));
    am.finish();
  }

  /** YARN-3011: Hadoop's Path parses the part of the name before the colon as a scheme. */
  static void declareColonInName() throws Exception {
    startAndProbeNode(createResource("export-10:30.csv", LocalResourceVisibility.PUBLIC), resource -> {});
  }

  /** YARN-3516: the first download fails while other resources are pending. */
  static void declareChangedFiles() throws Exception {
    Map<String, LocalResource> resources = new HashMap<>();
    for (String name : List.of("a.txt", "b.txt", "c.txt", "d.txt")) {
      LocalResource resource = createResource(name, LocalResourceVisibility.APPLICATION);
      resource.setTimestamp(resource.getTimestamp() - 60_000);
      resources.put(name, resource);
    }
    runContainer(resources);
  }

  /** YARN-6403. */
  static void declareNullUrl() throws Exception {
    startAndProbeNode(createResource("data.txt", LocalResourceVisibility.APPLICATION), resource -> resource.setResource(null));
  }

  /** YARN-6837. */
  static void declareNullVisibility() throws Exception {
    startAndProbeNode(createResource("data.txt", LocalResourceVisibility.APPLICATION), resource -> resource.setVisibility(null));
  }

  /** YARN-8812. */
  static void declareHyphenLink() throws Exception {
    runContainer(Map.of("-input.txt", createResource("input.txt", LocalResourceVisibility.APPLICATION)));
  }

  private static LocalResource createResource(String fileName, LocalResourceVisibility visibility) throws Exception {
    var directory = Files.createDirectories(java.nio.file.Path.of(conf.get("hadoop.tmp.dir")));
    var file = Files.writeString(directory.resolve(fileName), "data\n").toFile();
    file.setLastModified(1_700_000_000_000L);
    URL url = URL.newInstance("file", null, -1, file.getPath());
    return LocalResource.newInstance(url, LocalResourceType.FILE, visibility, file.length(), file.lastModified());
  }

  private static ContainerLaunchContext createLaunchContext(Map<String, LocalResource> resources) {
    ContainerLaunchContext context = createLaunchContext("true");
    context.setLocalResources(resources);
    return context;
  }

  /** Starts a container with `resources`, and waits until it completes. */
  private static void runContainer(Map<String, LocalResource> resources) throws Exception {
    BugAm am = BugAm.createRegistered();
    am.startContainer(am.allocateContainer(), createLaunchContext(resources));
    am.heartbeatUntil(() -> !am.completed.isEmpty());
    am.sendHeartbeats(2);
    am.finish();
  }

  /**
   * Starts a container with `resource`, and requests its status once an affected NodeManager has stopped.
   * `mutation` is applied after the client's own validation.
   */
  private static void startAndProbeNode(LocalResource resource, Consumer<LocalResource> mutation) throws Exception {
    BugAm am = BugAm.createRegistered();
    Container container = am.allocateContainer();
    ContainerLaunchContext context = createLaunchContext(Map.of("data", resource));
    mutation.accept(resource);
    am.startContainer(container, context);
    am.sendHeartbeats(15);
    am.logStatus(container);
    am.finish();
  }
}
