# What cluster.yaml needs in an AWS account, created once with CloudFormation (see docs/cluster.md).
# By default, Ray opens SSH to every address, and grants the head all of S3 and the workers none.
AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, security group and instance profiles of TRIDENT Sweep's cluster.

Parameters:
  SshFrom:
    Type: String
    Description: The addresses that may reach SSH, such as 203.0.113.7/32.
    AllowedPattern: '^(\d{1,3}\.){3}\d{1,3}/\d{1,2}$'
  BaseImage:
    Type: AWS::SSM::Parameter::Value<AWS::EC2::Image::Id>
    Default: /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-26.04/latest/ami-id

Resources:
  Storage:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    Properties:
      LifecycleConfiguration:
        Rules: # a reclaimed spot worker leaves an incomplete upload, which S3 bills indefinitely
          - Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }

  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from given addresses, and anything between the nodes
      SecurityGroupIngress:
        - { IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: { Ref: SshFrom } }
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: { "Fn::GetAtt": [Nodes, GroupId] }
      SourceSecurityGroupId: { "Fn::GetAtt": [Nodes, GroupId] }
      IpProtocol: "-1"

  UseStorage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{ Ref: HeadRole }, { Ref: WorkerRole }]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: { "Fn::Sub": "arn:aws:s3:::${Storage}" }
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: { "Fn::Sub": "arn:aws:s3:::${Storage}/*" }

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: trident-sweep-worker, Roles: [{ Ref: WorkerRole }] }

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - { Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }
      Policies:
        - PolicyName: start-and-end-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:Describe*", ec2:RunInstances, ec2:CreateTags]
                Resource: "*"
              - Effect: Allow
                Action: ec2:TerminateInstances
                Resource: "*"
                Condition: { "Null": { "aws:ResourceTag/ray-cluster-name": "false" } }
              - Effect: Allow
                Action: iam:PassRole
                Resource: { "Fn::GetAtt": [WorkerRole, Arn] }
              - Effect: Allow # for an account's first spot instance
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: { StringEquals: { "iam:AWSServiceName": spot.amazonaws.com } }
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: trident-sweep-head, Roles: [{ Ref: HeadRole }] }

Outputs:
  Bucket: { Value: { Ref: Storage } }
  Image: { Value: { Ref: BaseImage } }
  SecurityGroup: { Value: { "Fn::GetAtt": [Nodes, GroupId] } }
