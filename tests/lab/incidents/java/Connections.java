import java.net.HttpURLConnection;
import java.util.*;
import java.util.concurrent.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.server.api.ResourceManagerAdministrationProtocol;
import org.apache.hadoop.yarn.server.api.protocolrecords.RefreshQueuesRequest;
import org.apache.hadoop.yarn.client.ClientRMProxy;

/** Clients that connect to the wrong port, and ResourceManagers that are unavailable or overloaded. */
class Connections extends Scenario {
  static void sendRejectedCall() {
    expectFailure("getClusterMetrics at " + conf.get("yarn.resourcemanager.address"), Scenario::getClusterMetrics);
  }

  static void sendRejectedRefresh() {
    expectFailure("refreshQueues", () -> ClientRMProxy.createRMProxy(conf, ResourceManagerAdministrationProtocol.class)
        .refreshQueues(RefreshQueuesRequest.newInstance()));
  }

  static void callUnknownMethod() throws Exception {
    getClusterMetrics();
    expectFailure("getClusterNodeAttributes", () -> getClient().getClusterNodeAttributes(GetClusterNodeAttributesRequest.newInstance()));
  }

  static void sendHttpRequest() throws Exception {
    var url = new java.net.URL("http://" + conf.get("yarn.resourcemanager.address") + "/ws/v1/cluster/apps");
    HttpURLConnection connection = (HttpURLConnection) url.openConnection();
    log("GET " + url + ": " + connection.getResponseCode() + " " + new String(connection.getErrorStream().readAllBytes()));
  }

  static void runDuringFailover() throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("survives-a-failover");
    am.startContainer(am.allocateContainers(1, 256).get(0), createLaunchContext("sleep 15"));
    repeat(2, 1, am::heartbeat);
    invokeCallback("failover");
    expectFailure("allocate", am::heartbeat);
    am.register();
    am.startContainer(am.allocateContainers(1, 256).get(0), createLaunchContext("true"));
    am.heartbeatUntil(() -> am.completed.size() == 2);
    am.finish(FinalApplicationStatus.SUCCEEDED);
  }

  static void callPausedRm() throws Exception {
    UnmanagedAm am = UnmanagedAm.createRegistered("waits-for-the-rm");
    for (int pause = 0; pause < 3; pause++) {
      repeat(3, 1, () -> {
        am.heartbeat();
        getReport(am.id);
      });
      invokeCallback("pauseRm");
      long startTime = System.nanoTime();
      ExecutorService poller = Executors.newSingleThreadExecutor();
      Future<ApplicationReport> poll = poller.submit(() -> getReport(am.id));
      am.heartbeat();
      poll.get();
      log("allocate took " + (System.nanoTime() - startTime) / 1000000 + " ms");
    }
    am.finish(FinalApplicationStatus.SUCCEEDED);
  }

  static void sendBurst() throws Exception {
    getClient();
    Callable<Object> call = () -> {
      try {
        return getClient().getClusterNodes(GetClusterNodesRequest.newInstance());
      } catch (Exception e) {
        log("getClusterNodes: " + e.toString().split("\n")[0]);
        return null;
      }
    };
    Executors.newCachedThreadPool().invokeAll(Collections.nCopies(12, call));
  }

  static void submitLongNames() throws Exception {
    for (int i = 0; i < 2; i++) submit(createSubmission("x".repeat(65 << 20), "default", 128, null));
  }

  static void sendOversizeMessages() throws Exception {
    ApplicationSubmissionContext submission = createSubmission("huge-environment", "default", 128, "true");
    submission.getAMContainerSpec().setEnvironment(Map.of("BLOB", "x".repeat(130 << 20)));
    expectFailure("submit of " + submission.getApplicationId(), () -> submit(submission));
    expectFailure("getApplications", () -> getClient().getApplications(GetApplicationsRequest.newInstance()));
  }
}
