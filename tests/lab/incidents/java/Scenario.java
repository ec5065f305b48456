import java.io.BufferedReader;
import java.io.InputStreamReader;
import org.apache.hadoop.yarn.api.ApplicationClientProtocol;
import org.apache.hadoop.yarn.api.protocolrecords.*;
import org.apache.hadoop.yarn.api.records.*;
import org.apache.hadoop.yarn.client.ClientRMProxy;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.util.Records;

/**
 * Runs one static method of a subclass: Scenario CLASS METHOD [KEY=VALUE...]. The method's output is saved beside the
 * capture, as the log of Hadoop's own client.
 */
public class Scenario {
  interface Action {
    void run() throws Exception;
  }

  static final YarnConfiguration conf = new YarnConfiguration();
  private static final BufferedReader stdin = new BufferedReader(new InputStreamReader(System.in));
  private static ApplicationClientProtocol client;

  public static void main(String[] args) {
    try {
      for (int i = 2; i < args.length; i++) conf.set(args[i].split("=", 2)[0], args[i].split("=", 2)[1]);
      org.apache.hadoop.security.UserGroupInformation.setConfiguration(conf);
      Class.forName(args[0]).getDeclaredMethod(args[1]).invoke(null);
      System.exit(0);
    } catch (Exception e) {
      e.printStackTrace();
      System.exit(1);
    }
  }

  static void log(String text) {
    System.out.println(text.strip().replaceAll("\\s*\n\\s*", " "));
  }

  /** Invokes the Python callback `name`, and waits until it returns. */
  static void invokeCallback(String name) throws Exception {
    System.out.println("@" + name);
    stdin.readLine();
  }

  static void expectFailure(String description, Action action) {
    try {
      action.run();
    } catch (Exception e) {
      log(description + ": " + e.toString().split("\n\\s+at ")[0]);
      return;
    }
    throw new IllegalStateException(description + " did not fail");
  }

  static void repeat(int count, int pauseSeconds, Action action) throws Exception {
    for (int i = 0; i < count; i++) {
      action.run();
      Thread.sleep(pauseSeconds * 1000L);
    }
  }

  static ApplicationClientProtocol getClient() throws Exception {
    if (client == null) client = ClientRMProxy.createRMProxy(conf, ApplicationClientProtocol.class);
    return client;
  }

  static ContainerLaunchContext createLaunchContext(String command) {
    ContainerLaunchContext context = Records.newRecord(ContainerLaunchContext.class);
    context.setCommands(java.util.List.of(command));
    return context;
  }

  /** Creates a submission context. If `command` is null, the AM is unmanaged. */
  static ApplicationSubmissionContext createSubmission(String name, String queue, int memoryMb, String command) throws Exception {
    ApplicationId id = getClient().getNewApplication(GetNewApplicationRequest.newInstance()).getApplicationId();
    ContainerLaunchContext am = command == null ? Records.newRecord(ContainerLaunchContext.class) : createLaunchContext(command);
    return ApplicationSubmissionContext.newInstance(
        id, name, queue, Priority.newInstance(0), am, command == null, true, 1, Resource.newInstance(memoryMb, 1));
  }

  static ApplicationId submit(ApplicationSubmissionContext application) throws Exception {
    getClient().submitApplication(SubmitApplicationRequest.newInstance(application));
    return application.getApplicationId();
  }

  static ApplicationReport getReport(ApplicationId id) throws Exception {
    return getClient().getApplicationReport(GetApplicationReportRequest.newInstance(id)).getApplicationReport();
  }

  static void kill(ApplicationId id) throws Exception {
    while (!getClient().forceKillApplication(KillApplicationRequest.newInstance(id)).getIsKillCompleted()) Thread.sleep(500);
  }

  static void getClusterMetrics() throws Exception {
    getClient().getClusterMetrics(GetClusterMetricsRequest.newInstance());
  }
}
