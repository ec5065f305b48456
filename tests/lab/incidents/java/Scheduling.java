import java.util.List;
import org.apache.hadoop.yarn.api.records.*;

/** Unscheduled applications, invalid resource requests and AM protocol violations. */
class Scheduling extends Scenario {
  private static void pollReports(ApplicationId... ids) throws Exception {
    repeat(14, 5, () -> {
      for (ApplicationId id : ids) getReport(id);
    });
    for (ApplicationId id : ids) {
      ApplicationReport report = getReport(id);
      log(id + " (" + report.getName() + ") is " + report.getYarnApplicationState() + ": " + report.getDiagnostics());
    }
  }

  static void submitUnschedulableApplications() throws Exception {
    ApplicationId unregisteredId = submit(createSubmission("never-registers", "default", 1024, "sleep 600"));
    Thread.sleep(4000);
    pollReports(unregisteredId,
        submit(createSubmission("<script>alert(1)</script>", "default", 1024, "sleep 600")),
        submit(createSubmission("am-too-big-for-what-is-left", "other", 4096, "sleep 600")));
  }

  static void exceedUserLimit() throws Exception {
    submit(createSubmission("takes-the-users-share", "default", 1024, "sleep 600"));
    pollReports(submit(createSubmission("over-the-users-limit", "default", 1024, "sleep 600")));
  }

  static void submitWithoutNodes() throws Exception {
    pollReports(submit(createSubmission("no-nodes", "default", 1024, "sleep 600")));
  }

  static void sendUnsatisfiableRequests() throws Exception {
    UnmanagedAm noHeadroomAm = UnmanagedAm.createRegistered("no-headroom");
    noHeadroomAm.startContainer(noHeadroomAm.allocateContainers(1, 3072).get(0), createLaunchContext("sleep 600"));
    noHeadroomAm.addRequest(2, 2048).setPriority(Priority.newInstance(2));

    UnmanagedAm strictLocalityAm = UnmanagedAm.createRegistered("strict-locality");
    strictLocalityAm.addRequest(1, 128, "gone.lab.example");
    strictLocalityAm.addRequest(1, 128, "/default-rack").setRelaxLocality(false);
    strictLocalityAm.addRequest(1, 128).setRelaxLocality(false);

    UnmanagedAm blacklistingAm = UnmanagedAm.createRegistered("blacklisted-every-node");
    blacklistingAm.blacklist = ResourceBlacklistRequest.newInstance(List.of("nm1.lab.example"), List.of());
    blacklistingAm.addRequest(1, 128);

    UnmanagedAm labelAm = UnmanagedAm.createRegistered("label-with-no-node");
    labelAm.addRequest(1, 128).setNodeLabelExpression("gpu");

    List<UnmanagedAm> ams = List.of(noHeadroomAm, strictLocalityAm, blacklistingAm, labelAm);
    repeat(18, 4, () -> {
      for (UnmanagedAm am : ams) am.heartbeat();
    });
    for (UnmanagedAm am : ams) {
      log(am.id + " has " + am.allocated.size() + " containers; headroom " + am.heartbeat().getAvailableResources());
    }
  }

  static void allocateSurplusContainers() throws Exception {
    UnmanagedAm repeatingAm = UnmanagedAm.createRegistered("repeats-its-ask");
    for (Container container : repeatingAm.allocateContainers(2, 256)) repeatingAm.startContainer(container, createLaunchContext("sleep 600"));
    repeatingAm.pendingRequests.clear();
    repeat(12, 1, () -> {
      repeatingAm.addRequest(2, 256);
      repeatingAm.heartbeat().getAllocatedContainers().forEach(surplus -> repeatingAm.pendingReleases.add(surplus.getId()));
    });
    repeatingAm.addRequest(0, 256);
    repeat(2, 1, () -> repeatingAm.heartbeat().getAllocatedContainers().forEach(surplus -> repeatingAm.pendingReleases.add(surplus.getId())));
    log(repeatingAm.id + " needed 2 containers and got " + repeatingAm.allocated.size());
    repeatingAm.finish(FinalApplicationStatus.SUCCEEDED);

    UnmanagedAm idleAm = UnmanagedAm.createRegistered("never-starts-them");
    idleAm.allocateContainers(2, 256);
    idleAm.heartbeatUntil(() -> idleAm.completed.size() == 2);
    idleAm.finish(FinalApplicationStatus.FAILED);
  }

  static void sendInvalidRequests() throws Exception {
    UnmanagedAm memoryAm = UnmanagedAm.createRegistered("too-much-memory");
    memoryAm.addRequest(1, 16384);
    expectFailure("allocate", memoryAm::heartbeat);

    UnmanagedAm vcoresAm = UnmanagedAm.createRegistered("too-many-cores");
    vcoresAm.addRequest(1, 128).getCapability().setVirtualCores(64);
    expectFailure("allocate", vcoresAm::heartbeat);

    UnmanagedAm labelAm = UnmanagedAm.createRegistered("forbidden-label");
    labelAm.addRequest(1, 128).setNodeLabelExpression("gpu");
    expectFailure("allocate", labelAm::heartbeat);

    ApplicationSubmissionContext oversizeSubmission = createSubmission("am-too-big", "default", 16384, "true");
    expectFailure("submit of " + oversizeSubmission.getApplicationId(), () -> submit(oversizeSubmission));
  }

  static void violateAmProtocol() throws Exception {
    UnmanagedAm unregisteredAm = new UnmanagedAm("allocates-before-register", "default");
    expectFailure("allocate", unregisteredAm::heartbeat);

    UnmanagedAm reregisteringAm = UnmanagedAm.createRegistered("registers-twice");
    expectFailure("register", reregisteringAm::register);

    UnmanagedAm wrongResponseIdAm = UnmanagedAm.createRegistered("wrong-response-id");
    wrongResponseIdAm.heartbeat();
    wrongResponseIdAm.responseId = 43;
    expectFailure("allocate", wrongResponseIdAm::heartbeat);

    UnmanagedAm killedAm = UnmanagedAm.createRegistered("allocates-after-kill");
    killedAm.heartbeat();
    kill(killedAm.id);
    expectFailure("allocate", killedAm::heartbeat);

    UnmanagedAm retryingAm = UnmanagedAm.createRegistered("repeats-a-heartbeat");
    Container container = retryingAm.allocateContainers(1, 256).get(0);
    retryingAm.pendingRequests.clear();
    retryingAm.responseId--;
    retryingAm.sendAllocate().getAllocatedContainers().forEach(duplicate -> log("the repeated response contains " + duplicate.getId()));
    retryingAm.responseId++;
    retryingAm.startContainer(container, createLaunchContext("true"));
    retryingAm.heartbeatUntil(() -> !retryingAm.completed.isEmpty());
    retryingAm.finish(FinalApplicationStatus.SUCCEEDED);
  }

  static void triggerPreemption() throws Exception {
    UnmanagedAm overCapacityAm = UnmanagedAm.createRegistered("borrows-the-cluster");
    for (Container container : overCapacityAm.allocateContainers(4, 1024)) overCapacityAm.startContainer(container, createLaunchContext("sleep 600"));
    UnmanagedAm underCapacityAm = new UnmanagedAm("wants-its-share", "other").register();
    underCapacityAm.addRequest(2, 1024);
    for (int i = 0; underCapacityAm.allocated.size() < 2; i++) {
      if (i == 60) throw new IllegalStateException("nothing was preempted");
      PreemptionMessage message = overCapacityAm.heartbeat().getPreemptionMessage();
      if (message != null) message.getContract().getContainers().forEach(c -> log("preemption requested for " + c.getId()));
      for (Container container : underCapacityAm.heartbeat().getAllocatedContainers()) underCapacityAm.startContainer(container, createLaunchContext("sleep 600"));
      Thread.sleep(1000);
    }
    overCapacityAm.heartbeat();
  }
}
