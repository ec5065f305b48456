import static org.apache.hadoop.yarn.api.resource.PlacementConstraints.NODE;
import static org.apache.hadoop.yarn.api.resource.PlacementConstraints.targetNotIn;

import java.util.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.api.resource.PlacementConstraint;
import org.apache.hadoop.yarn.api.resource.PlacementConstraint.TargetExpression;

/** Bugs that an AM triggers with its calls to the ResourceManager. */
class ResourceManagerBugs extends Scenario {
  /** YARN-2604 and YARN-8720: 3072 MB is within the scheduler's maximum, but over the node's size or the queue's maximum. */
  static void requestLargeContainer() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.addRequest(1, 3072);
    am.sendHeartbeats(5);
    am.finish();
  }

  /** YARN-2694. */
  static void requestTwoLabels() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.addRequest(1, 256).setNodeLabelExpression("gpu && ssd");
    am.sendHeartbeats(5);
    am.finish();
  }

  /** YARN-3369: priority 2 has a request for a rack, but none for "*". */
  static void requestRackWithoutAny() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.addRequest(1, 256);
    am.addRequest(1, 256, "/default-rack").setPriority(Priority.newInstance(2));
    am.sendHeartbeats(1);
    Thread.sleep(10_000); // an affected ResourceManager stops meanwhile
    am.sendHeartbeats(1);
    am.finish();
  }

  /** YARN-3446. */
  static void blacklistOnlyNode() throws Exception {
    BugAm am = BugAm.createRegistered();
    String host = am.allocateContainer().getNodeId().getHost();
    am.blacklist = ResourceBlacklistRequest.newInstance(List.of(host), List.of());
    repeat(3, 1, () -> log("headroom: " + am.heartbeat().getAvailableResources()));
    am.finish();
  }

  /** YARN-4452. */
  static void registerUnmanaged() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.allocateContainer();
    am.sendHeartbeats(1);
    am.finish();
    Thread.sleep(3000);
    ApplicationReport report = getReport(am.id);
    log("state: " + report.getYarnApplicationState() + ", containers: " + report.getApplicationResourceUsageReport().getNumUsedContainers());
  }

  /** YARN-6640: an affected ResourceManager accepts any response id that is ahead of its own. */
  static void sendResponseIdAhead() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.sendHeartbeats(2);
    int expectedResponseId = am.responseId;
    am.responseId += 40;
    am.addRequest(1, 256);
    am.sendHeartbeats(1);
    if (am.responseId == expectedResponseId + 40) am.responseId = expectedResponseId; // the call failed
    am.sendHeartbeats(3);
    am.finish();
  }

  /** YARN-8195: the node has a container with one of the two tags that the second request excludes. */
  static void excludeTwoTags() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "master", 1, createAntiAffinity("self", "master")));
    am.heartbeatUntil(() -> !am.allocated.isEmpty());
    am.pendingSchedulingRequests.add(createSchedulingRequest(2, "worker", 1, createAntiAffinity("self", "master", "worker")));
    am.sendHeartbeats(5);
    am.finish();
  }

  /** YARN-8367. */
  static void requestWithoutConstraint() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "worker", 1, null));
    am.sendHeartbeats(4);
    am.finish();
  }

  /** YARN-9290. */
  static void requestInvalidNamespace() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "worker", 1, createAntiAffinity("typo", "worker")));
    am.sendHeartbeats(6);
    am.finish();
  }

  /** YARN-9921: both updates have the constraint of the pending request, with its tags in either order. */
  static void updateSchedulingRequest() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.blacklist = ResourceBlacklistRequest.newInstance(List.of("/default-rack"), List.of()); // keeps the request pending
    am.sendHeartbeats(1);
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "worker", 1, createAntiAffinity("self", "master", "worker")));
    am.sendHeartbeats(1);
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "worker", 2, createAntiAffinity("self", "master", "worker")));
    am.sendHeartbeats(1);
    am.pendingSchedulingRequests.add(createSchedulingRequest(1, "worker", 3, createAntiAffinity("self", "worker", "master")));
    am.sendHeartbeats(1);
    am.finish();
  }

  /** YARN-11702: the AM raises its total to 2 before it has received the first container. */
  static void raiseRequestBeforeGrant() throws Exception {
    BugAm am = BugAm.createRegistered();
    am.addRequest(1, 256);
    am.sendHeartbeats(1);
    Thread.sleep(2000); // the scheduler allocates the first container meanwhile
    am.addRequest(2, 256);
    am.sendHeartbeats(5);
    am.finish();
  }

  /** Creates a constraint that excludes nodes with any of `tags`, which are serialized in the given order. */
  private static PlacementConstraint createAntiAffinity(String namespace, String... tags) {
    var target = new TargetExpression(TargetExpression.TargetType.ALLOCATION_TAG, namespace, new LinkedHashSet<>(List.of(tags)));
    return targetNotIn(NODE, target).build();
  }

  private static SchedulingRequest createSchedulingRequest(int id, String tag, int count, PlacementConstraint constraint) {
    return SchedulingRequest.newInstance(id, Priority.newInstance(1), ExecutionTypeRequest.newInstance(), Set.of(tag),
        ResourceSizing.newInstance(count, Resource.newInstance(256, 1)), constraint);
  }
}
