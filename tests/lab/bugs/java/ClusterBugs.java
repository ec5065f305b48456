import java.util.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocol;
import org.apache.hadoop.yarn.server.api.protocolrecords.UpdateNodeResourceRequest;

/** Bugs that need a client, an administrator, a node, or several applications or attempts. The lab has only an RM. */
class ClusterBugs extends Scenario {
  /** YARN-1556. */
  static void getReportWithoutId() throws Exception {
    new ScriptedNode(8192, 8);
    BugAm.logFailure("getApplicationReport", () -> getReport(null));
  }

  /** YARN-10438. */
  static void getContainerReportWithoutId() throws Exception {
    new ScriptedNode(8192, 8);
    BugAm.logFailure("getContainerReport", () -> getClient().getContainerReport(GetContainerReportRequest.newInstance(null)));
  }

  /** YARN-4522. */
  static void submitToRestrictedQueue() throws Exception {
    new ScriptedNode(8192, 8);
    BugAm.logFailure("submitApplication", () -> {
      ApplicationId id = submit(createManagedSubmission("restricted"));
      Thread.sleep(1000);
      logState(id);
    });
  }

  /** YARN-11114. The pause lets the cluster become idle, so that no race decides the response. */
  static void listByQueuePath() throws Exception {
    ScriptedNode node = new ScriptedNode(8192, 8);
    submit(createManagedSubmission("default"));
    node.waitForLaunch();
    Thread.sleep(6000);
    GetApplicationsRequest request = GetApplicationsRequest.newInstance();
    request.setQueues(Set.of("root.default"));
    log("applications in root.default: " + getClient().getApplications(request).getApplicationList().size());
  }

  /** YARN-2637 and YARN-9797: the AM limit is a tenth of the node, which rounds up to 1664 MB and 3 vcores. */
  static void exceedAmLimit() throws Exception {
    ScriptedNode node = new ScriptedNode(16384, 21);
    Thread.sleep(1000);
    repeat(2, 0, () -> submit(createManagedSubmission("default")));
    waitForTwoAms(node);
  }

  /** YARN-3733. */
  static void submitBeforeFirstNode() throws Exception {
    repeat(2, 1, () -> submit(createManagedSubmission("default")));
    waitForTwoAms(new ScriptedNode(8192, 8));
  }

  /** YARN-3535: the node restarts between the allocation of a container and the AM's next heartbeat. */
  static void restartNodeBeforeDelivery() throws Exception {
    ScriptedNode node = new ScriptedNode(8192, 8);
    BugAm am = BugAm.createRegistered();
    am.addRequest(1, 1024);
    am.heartbeat();
    Thread.sleep(2000);
    node.register();
    Thread.sleep(1000);
    am.sendHeartbeats(4);
    am.finish();
  }

  /** YARN-999. */
  static void shrinkBusyNode() throws Exception {
    ScriptedNode node = new ScriptedNode(8192, 8);
    BugAm am = BugAm.createRegistered();
    startLargeContainer(am, node);
    var request = UpdateNodeResourceRequest.newInstance(Map.of(node.id, ResourceOption.newInstance(Resource.newInstance(1024, 8), 0)));
    ClientRMProxy.createRMProxy(conf, ResourceManagerAdministrationProtocol.class).updateNodeResource(request);
    am.sendHeartbeats(4);
    am.finish();
  }

  /** YARN-9413: DISKS_FAILED does not count as a failed attempt. A second application then needs the container's memory. */
  static void failOnlyAttempt() throws Exception {
    ScriptedNode node = new ScriptedNode(6144, 8);
    ApplicationSubmissionContext submission = createManagedSubmission("default");
    submission.setKeepContainersAcrossApplicationAttempts(true);
    ApplicationId id = submit(submission);
    StartContainerRequest launch = node.waitForLaunch();
    startLargeContainer(ScriptedNode.registerAm(launch), node);
    node.endContainer(ScriptedNode.getContainerId(launch), ContainerExitStatus.DISKS_FAILED);
    Thread.sleep(2000);
    logState(id);
    requestLargeContainer(BugAm.createRegistered());
  }

  /** YARN-6153: the third attempt's request fits only if the second attempt's container was killed. */
  static void failAfterValidityInterval() throws Exception {
    ScriptedNode node = new ScriptedNode(6144, 8);
    ApplicationSubmissionContext submission = createManagedSubmission("default");
    submission.setKeepContainersAcrossApplicationAttempts(true);
    submission.setMaxAppAttempts(2);
    submission.setAttemptFailuresValidityInterval(1500);
    submit(submission);
    ContainerId firstAm = ScriptedNode.getContainerId(node.waitForLaunch());
    Thread.sleep(1000);
    node.endContainer(firstAm, 1);
    StartContainerRequest launch = node.waitForLaunch();
    startLargeContainer(ScriptedNode.registerAm(launch), node);
    node.endContainer(ScriptedNode.getContainerId(launch), 1);
    requestLargeContainer(ScriptedNode.registerAm(node.waitForLaunch()));
  }

  private static ApplicationSubmissionContext createManagedSubmission(String queue) throws Exception {
    return createSubmission("bug", queue, 1024, "true");
  }

  /** Also pauses after each launch, so that the capture has its response and the heartbeats that list it. */
  private static void waitForTwoAms(ScriptedNode node) throws Exception {
    repeat(2, 1, node::waitForLaunch);
  }

  private static void startLargeContainer(BugAm am, ScriptedNode node) throws Exception {
    node.startContainer(am.allocateContainers(1, 4096).get(0).getId());
    am.sendHeartbeats(2);
  }

  private static void requestLargeContainer(BugAm am) throws Exception {
    am.addRequest(1, 4096);
    am.sendHeartbeats(4);
    log("containers of the last AM: " + am.allocated.size());
    am.finish();
  }

  private static void logState(ApplicationId id) throws Exception {
    ApplicationReport report = getReport(id);
    log(id + " is " + report.getYarnApplicationState() + " in " + report.getQueue());
  }
}
