import java.io.File;
import java.util.*;
import org.apache.hadoop.yarn.api.records.*;

/** Sessions of more than 2,000 calls, each with one failure. */
class LongSessions extends Scenario {
  private static final int ROUND_COUNT = 21, HEARTBEATS_PER_ROUND = 95;
  private static final Random random = new Random(1);
  private static UnmanagedAm am;

  private static void sendHeartbeat() throws Exception {
    am.heartbeat();
    Thread.sleep(10);
  }

  private static void addRequest(int priority, int count, int memoryMb) {
    for (String location : List.of("nm1.lab.example", "/default-rack", ResourceRequest.ANY)) {
      am.addRequest(count, memoryMb, location).setPriority(Priority.newInstance(priority));
    }
  }

  private static List<Container> allocateContainers(int priority, int count, int memoryMb) throws Exception {
    int previousCount = am.allocated.size();
    addRequest(priority, count, memoryMb);
    while (am.allocated.size() < previousCount + count) sendHeartbeat();
    addRequest(priority, 0, memoryMb);
    return new ArrayList<>(am.allocated.subList(previousCount, am.allocated.size()));
  }

  /** Declares the files `names`. The timestamp declared for `modifiedName` is older than the file's. */
  private static ContainerLaunchContext createContextWithResources(String modifiedName, String... names) throws Exception {
    Map<String, LocalResource> resources = new LinkedHashMap<>();
    for (String name : names) {
      File file = new File(name);
      file.createNewFile();
      long timestamp = file.lastModified() - (name.equals(modifiedName) ? 60000 : 0);
      URL url = URL.newInstance("file", null, -1, file.getAbsolutePath());
      resources.put(name, LocalResource.newInstance(url, LocalResourceType.FILE, LocalResourceVisibility.APPLICATION, 0, timestamp));
    }
    ContainerLaunchContext context = createLaunchContext("true");
    context.setLocalResources(resources);
    return context;
  }

  /** In each round a few tasks run, some with files to localize, and an unused container is released. */
  private static void runRounds(String name, Map<Integer, Action> actionsByRound) throws Exception {
    am = UnmanagedAm.createRegistered(name);
    for (int round = 0; round < ROUND_COUNT; round++) {
      int firstResponseId = am.responseId;
      List<Container> containers = allocateContainers(10 + round % 2 * 10, 2 + random.nextInt(3), 256);
      am.pendingReleases.add(containers.remove(0).getId());
      for (Container container : containers) {
        boolean localizes = round % 5 == 0 && container == containers.get(0);
        am.startContainer(container, localizes ? createContextWithResources("", "job.jar", "split-" + round) : createLaunchContext("true"));
      }
      if (actionsByRound.containsKey(round)) actionsByRound.get(round).run();
      while (am.responseId < firstResponseId + HEARTBEATS_PER_ROUND || !areCompleted(containers)) sendHeartbeat();
    }
    am.finish(FinalApplicationStatus.SUCCEEDED);
  }

  private static boolean areCompleted(List<Container> containers) {
    return containers.stream().allMatch(c -> am.completed.stream().anyMatch(s -> s.getContainerId().equals(c.getId())));
  }

  static void runWithInvalidRequest() throws Exception {
    runRounds("buried-ask", Map.of(14, () -> {
      addRequest(20, 2, 512);
      addRequest(5, 3, 6144);
      expectFailure("the ask", am::sendAllocate);
    }));
  }

  static void runWithFetchFailure() throws Exception {
    runRounds("buried-fetch", Map.of(12, () -> {
      List<Container> containers = allocateContainers(5, 1, 512);
      am.startContainer(containers.get(0), createContextWithResources("dict.txt", "a.jar", "b.jar", "c.xml", "dict.txt", "e.py"));
      while (!areCompleted(containers)) sendHeartbeat();
    }));
  }

  /** The request starves because of two containers that were allocated a thousand calls earlier. */
  static void runWithStarvedRequest() throws Exception {
    runRounds("buried-starvation", Map.of(4, () -> allocateContainers(2, 2, 2560), 16, () -> {
      for (int i = 0; i < 100; i++) sendHeartbeat();
      addRequest(5, 1, 4096);
      for (int i = 0; i < 250; i++) sendHeartbeat();
      addRequest(5, 0, 4096);
    }));
  }
}
