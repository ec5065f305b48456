import java.nio.ByteBuffer;
import java.util.*;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.api.*;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.InvalidResourceRequestException;

/** An AM on Hadoop's own clients: PlainMaster submit|launched CONTAINERS MEMORY [PROPERTY VALUE]... */
public class PlainMaster {
  public static void main(String[] args) throws Exception {
    YarnConfiguration conf = new YarnConfiguration();
    for (int at = 3; at < args.length; at += 2) conf.set(args[at], args[at + 1]);
    UserGroupInformation.setConfiguration(conf);
    if (args[0].equals("submit")) submit(conf);

    AMRMClient<AMRMClient.ContainerRequest> rm = AMRMClient.createAMRMClient();
    rm.init(conf);
    rm.start();
    System.out.println("largest " + rm.registerApplicationMaster("", -1, "").getMaximumResourceCapability().getMemory());
    try {
      work(conf, rm, Integer.parseInt(args[1]), Integer.parseInt(args[2]));
    } catch (InvalidResourceRequestException refusal) {
      System.out.println("caught " + refusal.getClass().getName() + " " + refusal.getMessage().split("\n")[0]);
      return;
    }
    rm.unregisterApplicationMaster(FinalApplicationStatus.SUCCEEDED, "", "");
    System.out.println("finished");
  }

  static void submit(YarnConfiguration conf) throws Exception {
    YarnClient client = YarnClient.createYarnClient();
    client.init(conf);
    client.start();
    ApplicationSubmissionContext context = client.createApplication().getApplicationSubmissionContext();
    context.setUnmanagedAM(true);
    context.setAMContainerSpec(launch());
    ApplicationId id = client.submitApplication(context);
    System.out.println("nodes " + client.getNodeReports(NodeState.RUNNING).size());
    ApplicationAttemptId attempt = client.getApplicationReport(id).getCurrentApplicationAttemptId();
    System.out.println("attempt " + client.getApplicationAttemptReport(attempt).getYarnApplicationAttemptState());
    UserGroupInformation.getCurrentUser().addToken(client.getAMRMToken(id));
  }

  static void work(YarnConfiguration conf, AMRMClient<AMRMClient.ContainerRequest> rm, int wanted, int memory)
      throws Exception {
    NMClient nodes = NMClient.createNMClient();
    nodes.init(conf);
    nodes.start();
    Deque<AMRMClient.ContainerRequest> asks = new ArrayDeque<>();
    for (int count = 0; count < wanted; count++) {
      asks.add(new AMRMClient.ContainerRequest(Resource.newInstance(memory, 1), null, null, Priority.newInstance(0)));
      rm.addContainerRequest(asks.getLast());
    }
    Set<ContainerId> running = new HashSet<>();
    while (!asks.isEmpty() || !running.isEmpty()) {
      AllocateResponse response = rm.allocate(0.5f);
      List<Container> granted = new ArrayList<>(response.getAllocatedContainers());
      Collections.reverse(granted);
      for (Container container : granted) {
        rm.removeContainerRequest(asks.remove());
        nodes.startContainer(container, launch());
        running.add(container.getId());
        System.out.println("started " + container.getId() + " on " + container.getNodeId());
      }
      for (ContainerStatus status : response.getCompletedContainersStatuses()) {
        running.remove(status.getContainerId());
        System.out.println("ended " + status.getContainerId() + " " + status.getExitStatus());
      }
      Thread.sleep(20);
    }
  }

  static ContainerLaunchContext launch() {
    return ContainerLaunchContext.newInstance(
        new HashMap<>(), new HashMap<>(), Arrays.asList("true"), new HashMap<String, ByteBuffer>(), null, null);
  }
}
