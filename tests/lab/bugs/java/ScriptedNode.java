import java.lang.reflect.Proxy;
import java.net.InetSocketAddress;
import java.util.*;
import java.util.concurrent.*;
import org.apache.hadoop.yarn.api.ContainerManagementProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.ipc.YarnRPC;
import org.apache.hadoop.yarn.server.api.*;
import org.apache.hadoop.yarn.server.api.protocolrecords.*;
import org.apache.hadoop.yarn.server.api.records.*;
import org.apache.hadoop.yarn.server.nodemanager.security.NMTokenSecretManagerInNM;
import org.apache.hadoop.yarn.server.utils.BuilderUtils;
import org.apache.hadoop.yarn.server.utils.YarnServerSecurityUtils;
import org.apache.hadoop.yarn.util.Records;

/** A NodeManager on Hadoop's protocol classes. Its containers run nothing, and end when the scenario or the RM ends them. */
class ScriptedNode extends Scenario {
  private static final int HEARTBEAT_INTERVAL_MS = 300;
  private static final int LAUNCH_TIMEOUT_SECONDS = 5;
  final NodeId id;

  private final Resource size;
  private final ResourceTracker tracker = ServerRMProxy.createRMProxy(conf, ResourceTracker.class);
  private final NMTokenSecretManagerInNM secrets = new NMTokenSecretManagerInNM();
  private final BlockingQueue<StartContainerRequest> launches = new LinkedBlockingQueue<>();
  private final Map<ContainerId, ContainerStatus> statuses = new LinkedHashMap<>();
  private RegisterNodeManagerResponse registration;
  private int responseId;

  /** Listens on the address of the lab's first node, registers, and starts the heartbeats. */
  ScriptedNode(int memoryMb, int vcores) throws Exception {
    id = NodeId.newInstance(conf.get(YarnConfiguration.RM_HOSTNAME).replaceAll("\\d+$", "21"), 8041);
    size = Resource.newInstance(memoryMb, vcores);
    secrets.setNodeId(id);
    Class<?>[] protocols = {ContainerManagementProtocol.class};
    Object service = Proxy.newProxyInstance(getClass().getClassLoader(), protocols, (proxy, method, arguments) -> handleCall(arguments[0]));
    YarnRPC.create(conf).getServer(protocols[0], service, new InetSocketAddress(id.getHost(), id.getPort()), conf, secrets, 1).start();
    register();
    Executors.newSingleThreadScheduledExecutor().scheduleWithFixedDelay(
        () -> BugAm.logFailure("nodeHeartbeat", this::sendHeartbeat), 0, HEARTBEAT_INTERVAL_MS, TimeUnit.MILLISECONDS);
  }

  /** Registers with no container, as a NodeManager does after a restart without recovery. */
  synchronized void register() throws Exception {
    statuses.clear();
    registration = tracker.registerNodeManager(RegisterNodeManagerRequest.newInstance(id, 8042, size, "3.4.2", List.of(), List.of()));
    secrets.setMasterKey(registration.getNMTokenMasterKey());
    responseId = 0;
  }

  synchronized void startContainer(ContainerId container) {
    statuses.put(container, ContainerStatus.newInstance(container, ContainerState.RUNNING, "", ContainerExitStatus.INVALID));
  }

  synchronized void endContainer(ContainerId container, int exitStatus) {
    statuses.replace(container, ContainerStatus.newInstance(container, ContainerState.COMPLETE, "", exitStatus));
  }

  /** Returns the RM's next launch of an AM, or null after the timeout. */
  StartContainerRequest waitForLaunch() throws Exception {
    StartContainerRequest launch = launches.poll(LAUNCH_TIMEOUT_SECONDS, TimeUnit.SECONDS);
    log(launch == null ? "no AM launched within " + LAUNCH_TIMEOUT_SECONDS + " s" : "AM launched in " + getContainerId(launch));
    return launch;
  }

  static ContainerId getContainerId(StartContainerRequest launch) throws Exception {
    return BuilderUtils.newContainerTokenIdentifier(launch.getContainerToken()).getContainerID();
  }

  /** Returns an AM that has registered with the AMRM token of `launch`. */
  static BugAm registerAm(StartContainerRequest launch) throws Exception {
    var token = YarnServerSecurityUtils.parseCredentials(launch.getContainerLaunchContext()).getAllTokens().iterator().next();
    ApplicationReport report = Records.newRecord(ApplicationReport.class);
    report.setCurrentApplicationAttemptId(getContainerId(launch).getApplicationAttemptId());
    report.setAMRMToken(Token.newInstance(token.getIdentifier(), token.getKind().toString(), token.getPassword(), ""));
    BugAm am = new BugAm(report);
    am.register();
    return am;
  }

  private Object handleCall(Object request) throws Exception {
    if (request instanceof StartContainersRequest start) {
      StartContainerRequest launch = start.getStartContainerRequests().get(0);
      startContainer(getContainerId(launch));
      launches.add(launch);
      return StartContainersResponse.newInstance(Map.of(), List.of(getContainerId(launch)), Map.of());
    }
    List<ContainerId> containers = ((StopContainersRequest) request).getContainerIds();
    containers.forEach(container -> endContainer(container, ContainerExitStatus.KILLED_BY_APPMASTER));
    return StopContainersResponse.newInstance(containers, Map.of());
  }

  private synchronized void sendHeartbeat() throws Exception {
    NodeStatus status = Records.newRecord(NodeStatus.class);
    status.setNodeId(id);
    status.setResponseId(responseId);
    status.setContainersStatuses(new ArrayList<>(statuses.values()));
    status.setNodeHealthStatus(NodeHealthStatus.newInstance(true, "", System.currentTimeMillis()));
    NodeHeartbeatResponse response = tracker.nodeHeartbeat(
        NodeHeartbeatRequest.newInstance(status, registration.getContainerTokenMasterKey(), registration.getNMTokenMasterKey(), null));
    responseId = response.getResponseId();
    statuses.values().removeIf(each -> each.getState() == ContainerState.COMPLETE);
    for (ContainerId container : List.copyOf(statuses.keySet())) {
      if (response.getContainersToCleanup().contains(container)) {
        endContainer(container, ContainerExitStatus.KILLED_BY_RESOURCEMANAGER);
      } else if (response.getApplicationsToCleanup().contains(container.getApplicationAttemptId().getApplicationId())) {
        endContainer(container, ContainerExitStatus.KILLED_AFTER_APP_COMPLETION);
      }
    }
  }
}
