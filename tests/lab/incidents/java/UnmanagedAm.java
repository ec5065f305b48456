import java.net.InetSocketAddress;
import java.security.PrivilegedExceptionAction;
import java.util.*;
import java.util.function.BooleanSupplier;
import org.apache.hadoop.net.NetUtils;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.client.NMProxy;
import org.apache.hadoop.yarn.ipc.YarnRPC;
import org.apache.hadoop.yarn.util.ConverterUtils;

/** An unmanaged AM on Hadoop's protocol classes. Unlike AMRMClient, it lets a scenario violate the protocol. */
class UnmanagedAm extends Scenario {
  final ApplicationId id;
  final List<Container> allocated = new ArrayList<>();
  final List<ContainerStatus> completed = new ArrayList<>();
  final List<ResourceRequest> pendingRequests = new ArrayList<>();
  final List<ContainerId> pendingReleases = new ArrayList<>();
  ResourceBlacklistRequest blacklist;
  int responseId;
  boolean keyRolled;

  private final ApplicationReport acceptedReport;
  private final Map<NodeId, Token> nodeTokens = new HashMap<>();
  private final Map<NodeId, ContainerManagementProtocol> nodes = new HashMap<>();
  ApplicationMasterProtocol scheduler;

  UnmanagedAm(String name, String queue) throws Exception {
    id = submit(createSubmission(name, queue, 128, null));
    ApplicationReport report;
    do {
      Thread.sleep(300);
      report = getReport(id);
    } while (report.getAMRMToken() == null);
    acceptedReport = report;
    log(id + " is " + name);
    connect();
  }

  /** Acts as the AM of an existing attempt. `report` has its id and its AMRM token. */
  UnmanagedAm(ApplicationReport report) throws Exception {
    id = report.getCurrentApplicationAttemptId().getApplicationId();
    acceptedReport = report;
    connect();
  }

  static UnmanagedAm createRegistered(String name) throws Exception {
    return new UnmanagedAm(name, "default").register();
  }

  private UserGroupInformation createUserWithToken(org.apache.hadoop.security.token.Token<?> token) {
    UserGroupInformation user = UserGroupInformation.createRemoteUser(acceptedReport.getCurrentApplicationAttemptId().toString());
    user.addToken(token);
    return user;
  }

  /** Opens a new connection with the attempt's initial AMRM token. */
  void connect() throws Exception {
    var token = ConverterUtils.convertFromYarn(acceptedReport.getAMRMToken(), ClientRMProxy.getAMRMTokenService(conf));
    scheduler = createUserWithToken(token).doAs((PrivilegedExceptionAction<ApplicationMasterProtocol>)
        () -> ClientRMProxy.createRMProxy(conf, ApplicationMasterProtocol.class));
  }

  UnmanagedAm register() throws Exception {
    scheduler.registerApplicationMaster(RegisterApplicationMasterRequest.newInstance("gw.lab.example", -1, ""));
    responseId = 0;
    return this;
  }

  ResourceRequest addRequest(int count, int memoryMb) {
    return addRequest(count, memoryMb, ResourceRequest.ANY);
  }

  ResourceRequest addRequest(int count, int memoryMb, String location) {
    ResourceRequest ask = ResourceRequest.newInstance(Priority.newInstance(1), location, Resource.newInstance(memoryMb, 1), count);
    pendingRequests.add(ask);
    return ask;
  }

  /** Sends the pending requests and releases, without recording the response. */
  AllocateResponse sendAllocate() throws Exception {
    var request = AllocateRequest.newInstance(responseId, 0, new ArrayList<>(pendingRequests), new ArrayList<>(pendingReleases), blacklist);
    pendingRequests.clear();
    pendingReleases.clear();
    blacklist = null;
    return scheduler.allocate(request);
  }

  AllocateResponse heartbeat() throws Exception {
    AllocateResponse response = sendAllocate();
    responseId = response.getResponseId();
    keyRolled |= response.getAMRMToken() != null;
    response.getNMTokens().forEach(token -> nodeTokens.put(token.getNodeId(), token.getToken()));
    allocated.addAll(response.getAllocatedContainers());
    completed.addAll(response.getCompletedContainersStatuses());
    response.getAllocatedContainers().forEach(c -> log("granted " + c.getId() + " on " + c.getNodeId()));
    response.getCompletedContainersStatuses().forEach(c -> log(
        "completed " + c.getContainerId() + " with " + c.getExitStatus() + ": " + c.getDiagnostics().strip().split("\n")[0]));
    response.getUpdatedNodes().forEach(node -> log(node.getNodeId() + " is " + node.getNodeState()));
    return response;
  }

  /** Sends a heartbeat every second until `condition` is true. */
  void heartbeatUntil(BooleanSupplier condition) throws Exception {
    for (int i = 0; i < 120; i++) {
      heartbeat();
      if (condition.getAsBoolean()) return;
      Thread.sleep(1000);
    }
    throw new IllegalStateException(id + " timed out");
  }

  /** Requests `count` containers, waits for them, and then cancels the request. */
  List<Container> allocateContainers(int count, int memoryMb) throws Exception {
    int previousCount = allocated.size();
    addRequest(count, memoryMb);
    heartbeatUntil(() -> allocated.size() >= previousCount + count);
    addRequest(0, memoryMb);
    return new ArrayList<>(allocated.subList(previousCount, allocated.size()));
  }

  void startContainer(Container container, ContainerLaunchContext context) throws Exception {
    var request = StartContainerRequest.newInstance(context, container.getContainerToken());
    getNmProxy(container).startContainers(StartContainersRequest.newInstance(List.of(request))).getFailedRequests()
        .forEach((failed, e) -> log("could not start " + failed + ": " + e.getMessage()));
  }

  ContainerManagementProtocol getNmProxy(Container container) {
    return nodes.computeIfAbsent(container.getNodeId(), node -> {
      InetSocketAddress address = NetUtils.createSocketAddr(node.toString());
      UserGroupInformation user = createUserWithToken(ConverterUtils.convertFromYarn(nodeTokens.get(node), address));
      return NMProxy.createNMProxy(conf, ContainerManagementProtocol.class, user, YarnRPC.create(conf), address);
    });
  }

  void finish(FinalApplicationStatus status) throws Exception {
    var request = FinishApplicationMasterRequest.newInstance(status, "", "");
    while (!scheduler.finishApplicationMaster(request).getIsUnregistered()) Thread.sleep(200);
  }
}
