import java.io.File;
import java.util.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.server.api.*;
import org.apache.hadoop.yarn.server.api.protocolrecords.*;
import org.apache.hadoop.yarn.server.api.records.*;
import org.apache.hadoop.yarn.util.YarnVersionInfo;

/** Container and node failures. */
class Nodes extends Scenario {
  static void exceedMemoryLimits() throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("outgrows-its-containers");
    List<Container> containers = am.allocateContainers(2, 128);
    am.startContainer(containers.get(0), createLaunchContext("{ head -c 300M /dev/zero; sleep 600; } | dd bs=400M iflag=fullblock of=/dev/null"));
    am.startContainer(containers.get(1), createLaunchContext("sleep 600 | dd bs=2G of=/dev/null")); // allocates virtual memory only
    am.heartbeatUntil(() -> am.completed.size() == 2);
    am.finish(FinalApplicationStatus.FAILED);
  }

  private static ContainerLaunchContext createContextWithResources(File file, long timestamp, LocalResourceVisibility visibility) {
    URL url = URL.newInstance("file", null, -1, file.getAbsolutePath());
    ContainerLaunchContext context = createLaunchContext("true");
    context.setLocalResources(Map.of(file.getName(), LocalResource.newInstance(url, LocalResourceType.FILE, visibility, 0, timestamp)));
    return context;
  }

  static void failLocalization() throws Exception {
    File modifiedFile = new File("changed.jar");
    modifiedFile.createNewFile();
    UnmanagedAm am = UnmanagedAm.createRegistered("bad-resources");
    List<Container> containers = am.allocateContainers(3, 128);
    am.startContainer(containers.get(0), createContextWithResources(modifiedFile, modifiedFile.lastModified() - 60000, LocalResourceVisibility.APPLICATION));
    am.startContainer(containers.get(1), createContextWithResources(new File("missing.jar"), 1, LocalResourceVisibility.PRIVATE));
    am.startContainer(containers.get(2), createContextWithResources(new File("missing-public.jar"), 1, LocalResourceVisibility.PUBLIC));
    am.heartbeatUntil(() -> am.completed.size() == 3);
    am.finish(FinalApplicationStatus.FAILED);
  }

  static void stallLocalization() throws Exception {
    File pipe = new File("never-arrives.jar");
    new ProcessBuilder("mkfifo", pipe.getPath()).start().waitFor();
    UnmanagedAm am = UnmanagedAm.createRegistered("stalled-download");
    am.startContainer(am.allocateContainers(1, 128).get(0), createContextWithResources(pipe, pipe.lastModified(), LocalResourceVisibility.APPLICATION));
    repeat(14, 5, am::heartbeat);
    log(am.completed.size() + " containers completed");
  }

  /** Starts one container on each of two nodes, injects a fault, and waits until `count` containers complete. */
  private static void loseContainers(int count) throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("runs-on-both-nodes");
    for (Container container : am.allocateContainers(2, 4096)) am.startContainer(container, createLaunchContext("sleep 600"));
    repeat(4, 1, am::heartbeat);
    invokeCallback("injectFault");
    am.heartbeatUntil(() -> am.completed.size() == count);
    repeat(3, 1, am::heartbeat);
  }

  static void runOnUnhealthyNodes() throws Exception {
    loseContainers(2);
  }

  static void startOnFailedDisk() throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("starts-on-a-bad-disk");
    Container container = am.allocateContainers(1, 128).get(0);
    invokeCallback("injectFault");
    am.startContainer(container, createLaunchContext("true"));
    repeat(6, 1, am::heartbeat);
  }

  static void runOnLostNode() throws Exception {
    loseContainers(1);
  }

  /** Simulates a NodeManager that sends a stale response id, which a real one does not do. */
  static void sendStaleNodeHeartbeat() throws Exception {
    ResourceTracker tracker = ServerRMProxy.createRMProxy(conf, ResourceTracker.class);
    NodeId node = NodeId.newInstance("gw.lab.example", 8041);
    RegisterNodeManagerResponse keys = tracker.registerNodeManager(
        RegisterNodeManagerRequest.newInstance(node, 8042, Resource.newInstance(1024, 1), YarnVersionInfo.getVersion(), null, null));
    for (int responseId : new int[] {0, 1, 2, 3, 0}) {
      Thread.sleep(1000);
      NodeHealthStatus health = NodeHealthStatus.newInstance(true, "", System.currentTimeMillis());
      NodeStatus status = NodeStatus.newInstance(node, responseId, List.of(), List.of(), health, null, null, null);
      NodeHeartbeatResponse response = tracker.nodeHeartbeat(
          NodeHeartbeatRequest.newInstance(status, keys.getContainerTokenMasterKey(), keys.getNMTokenMasterKey(), null));
      if (response.getNodeAction() != NodeAction.NORMAL) log(node + " got " + response.getNodeAction() + ": " + response.getDiagnosticsMessage());
    }
  }
}
