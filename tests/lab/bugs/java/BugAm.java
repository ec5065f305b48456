import java.util.*;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;

/** An unmanaged AM that also sends scheduling requests, and logs a failed call instead of throwing. */
class BugAm extends UnmanagedAm {
  private static final int HEARTBEAT_INTERVAL_MS = 1000;
  final List<SchedulingRequest> pendingSchedulingRequests = new ArrayList<>();

  BugAm() throws Exception {
    super("bug", "default");
  }

  BugAm(ApplicationReport report) throws Exception {
    super(report);
  }

  static BugAm createRegistered() throws Exception {
    BugAm am = new BugAm();
    am.register();
    return am;
  }

  static void logFailure(String method, Action action) {
    try {
      action.run();
    } catch (Exception e) {
      log(method + " failed: " + e.toString().split("\n")[0]);
    }
  }

  @Override
  AllocateResponse sendAllocate() throws Exception {
    if (pendingSchedulingRequests.isEmpty()) return super.sendAllocate();
    var request = AllocateRequest.newBuilder().responseId(responseId).schedulingRequests(List.copyOf(pendingSchedulingRequests)).build();
    pendingSchedulingRequests.clear();
    return scheduler.allocate(request);
  }

  /** Sends `count` heartbeats, each followed by the heartbeat interval. */
  void sendHeartbeats(int count) throws Exception {
    for (int i = 0; i < count; i++) {
      logFailure("allocate", () -> heartbeat().getRejectedSchedulingRequests().forEach(r -> log("rejected: " + r.getReason())));
      Thread.sleep(HEARTBEAT_INTERVAL_MS);
    }
  }

  Container allocateContainer() throws Exception {
    return allocateContainers(1, 256).get(0);
  }

  void logStatus(Container container) {
    var request = GetContainerStatusesRequest.newInstance(List.of(container.getId()));
    logFailure("getContainerStatuses", () -> {
      var response = getNmProxy(container).getContainerStatuses(request);
      response.getContainerStatuses().forEach(status -> log("status: " + status.getState() + ", exit status " + status.getExitStatus()));
      response.getFailedRequests().forEach((id, e) -> log("no status: " + e.getMessage()));
    });
  }

  void finish() {
    logFailure("finishApplicationMaster", () -> finish(FinalApplicationStatus.SUCCEEDED));
  }
}
